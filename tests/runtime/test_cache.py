import struct
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zeroskip._kernels.cuda import divisor_bytes
from zeroskip._runtime import cache, nvrtc
from zeroskip._runtime.arguments import parameter_bytes


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ZEROSKIP_CACHE_DIR", str(tmp_path))
    return tmp_path


def only_entry(folder):
    (path,) = (path for path in folder.rglob("*") if path.is_file())
    return path


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write("section", "key", b"content")
    assert cache.read("section", "key") == b"content"
    path = only_entry(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("section", "key") is None


def test_a_home_that_cannot_be_written_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "home").touch()  # A file, since permissions do not stop root.
    for name in ("ZEROSKIP_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cache.write("section", "key", b"content")
    assert cache.read("section", "key") is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_never_show_a_reader_half_an_entry(folder):
    contents = [bytes([value]) * 200_000 for value in range(40)]
    cache.write("section", "key", contents[0])
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        writes = [pool.submit(cache.write, "section", "key", content) for content in contents]
        while not all(write.done() for write in writes):
            assert cache.read("section", "key") in contents
    assert only_entry(folder)


def test_a_kernel_is_compiled_once_and_again_when_its_entry_is_damaged(folder, monkeypatch):
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    compiled = []
    monkeypatch.setattr(nvrtc, "compile_variant", lambda *what: (compiled.append(what) or b"code", ""))
    variant, in_a_new_process = nvrtc.Variant.of(Path(__file__), SIZE=1), nvrtc.cubin.__wrapped__
    assert in_a_new_process(variant, "sm_80") == in_a_new_process(variant, "sm_80") == b"code"
    assert len(compiled) == 1
    only_entry(folder).write_bytes(b"rubbish")
    assert in_a_new_process(variant, "sm_80") == b"code"
    assert len(compiled) == 2


@pytest.fixture
def variant(folder):
    """Its headers lie in its own folder, in one that it names, and in one that only a header names."""
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    texts = {
        "own/kernel.cu": '#include "own.cuh"\nextern "C" __global__ void kernel(int* y) { *y = VALUE; }',
        "own/own.cuh": '#include "shared.cuh"',
        "shared/shared.cuh": '#include "../far/far.cuh"',
        "far/far.cuh": '#include "farthest.cuh"',
        "far/farthest.cuh": "#define VALUE 1",
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    return nvrtc.Variant.of(folder / "own/kernel.cu", folder / "shared")


@pytest.mark.parametrize("header", ["own/own.cuh", "shared/shared.cuh", "far/farthest.cuh"])
def test_an_edit_of_any_header_compiles_anew(variant, folder, header):
    in_a_new_process = nvrtc.cubin.__wrapped__
    before = in_a_new_process(variant, "sm_80")
    (folder / header).write_text("#define VALUE 2\n")
    assert in_a_new_process(variant, "sm_80") != before


def test_no_header_comes_from_the_working_folder(variant, folder, monkeypatch):
    expected, _ = nvrtc.compile_variant(variant, "sm_80")
    for name in ("own.cuh", "shared.cuh", "farthest.cuh"):
        (folder / name).write_text("#error from the working folder\n")
    monkeypatch.chdir(folder)
    assert nvrtc.compile_variant(variant, "sm_80")[0] == expected
    (folder / "shared/shared.cuh").unlink()
    with pytest.raises(RuntimeError, match=r"own\.cuh includes shared\.cuh, which does not exist"):
        nvrtc.compile_variant(variant, "sm_80")


@pytest.mark.parametrize(
    ("known", "gpu", "target"),
    [
        ([80, 90, 100, 101, 120], "sm_90a", "sm_90a"),
        ([80, 90, 100, 101, 120], "sm_121", "sm_120"),
        ([80, 90, 100, 101, 120], "sm_103", "sm_100"),
        ([80, 90, 100, 101, 120], "sm_130", "compute_120"),
        ([80, 86, 87, 89], "sm_88", "sm_86"),
        ([80, 86, 89], "sm_87", "compute_86"),
    ],
)
def test_a_gpu_that_nvrtc_does_not_know_gets_the_nearest_code(variant, monkeypatch, known, gpu, target):
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, known))
    assert nvrtc.nearest_target(gpu) == target


def test_the_nearest_code_is_machine_code_or_ptx(variant):
    assert parameter_bytes(nvrtc.cubin(variant, "sm_91"), "kernel") == 8
    code = nvrtc.cubin(variant, "sm_990")
    assert b".entry kernel" in code
    assert code.endswith(b"\0")
    assert parameter_bytes(code, "kernel") is None


@pytest.mark.parametrize(
    ("cuda", "remedy"), [("12.8", 'pip install "cuda-bindings==12.*"'), (None, "a CUDA build of PyTorch")]
)
def test_missing_bindings_are_named(monkeypatch, cuda, remedy):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr(nvrtc, "_version", nvrtc._version.__wrapped__)
    assert remedy in nvrtc.why_unavailable.__wrapped__()


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 300))
def test_the_kernels_division_is_exact(number, divisor):
    _, multiplier, shift = struct.unpack("i2I", divisor_bytes(divisor))
    assert ((number * multiplier >> 32) + number) % 2**32 >> shift == number // divisor
