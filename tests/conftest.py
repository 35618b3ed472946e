import gc
import logging
import os
import re
from unittest.mock import patch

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


def pytest_collection_finish():
    # The cycle collector would walk PyTorch's million objects again and again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    # pytest listens to every logger that does not propagate, and this one then prints each traced graph.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless the caller has named a folder."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # Workers compile the same code.
    os.environ.setdefault("ZEROSKIP_CACHE_DIR", str(shared / "cache"))


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def no_unpacking():
    """Inside its block, a weight that is made dense fails the test."""
    from zeroskip import PackedWeight

    return lambda: patch.object(PackedWeight, "to_dense", side_effect=AssertionError("a weight was unpacked"))


@pytest.fixture
def untraced(monkeypatch):
    """`accelerate` times and packs layers but fuses nothing, as for a model that cannot be captured.

    Tracing is most of its time, and a test of what lies around it has no use for that.
    """
    monkeypatch.setattr("zeroskip._graph.acceleration.observe_graphs", lambda *_: [])


@pytest.fixture(autouse=True)
def _no_hidden_failure(caplog):
    """A graph that cannot be rewritten still runs, unfused, and so would pass most tests."""
    yield
    warned = [each.getMessage() for each in caplog.get_records("call") if each.name.startswith("zeroskip")]
    assert not [text for text in warned if re.search("could not be traced|(model|search) failed", text)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    """cuDNN may round to TF32 by default, but does not always, so its error would be no yardstick."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
