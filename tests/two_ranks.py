import os
import subprocess
import sys
from pathlib import Path

import zeroskip as zs


def run_two_ranks(script, folder):
    """The script forks, and its two ranks meet in `folder`."""
    paths = [str(Path(zs.__file__).parents[1]), str(Path(__file__).parent)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, script, folder], env=environment, timeout=300, check=True)
