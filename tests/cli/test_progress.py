import queue
import re
import threading

from zeroskip import _progress
from zeroskip._cli import output
from zeroskip._progress import track


def test_a_log_gets_plain_lines_while_one_step_takes_long(monkeypatch, capsys):
    lines, threads, say = queue.Queue(), threading.active_count(), output.say
    monkeypatch.setattr(output, "say", lambda line: (say(line), lines.put(line)))
    monkeypatch.setattr(_progress, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(_progress, "_LINE_SECONDS", 0.001)
    with output.progress_bars(), output.stage("Pruning"):
        for done, _ in enumerate(track("abc", "Layers")):
            while not lines.get(timeout=60).endswith(f"Layers {done}/3"):
                pass
    written = capsys.readouterr()
    assert re.search(r"^\[0:\d\d:\d\d\] Pruning > Layers 2/3$", written.err, re.MULTILINE)
    assert (written.out, threading.active_count()) == ("", threads)
    assert not {"\r", "\x1b"} & set(written.err)
