import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless the caller has named a folder."""
    os.environ.setdefault("ZEROSKIP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    """cuDNN may round to TF32 by default, but does not always, so its error would be no yardstick."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
