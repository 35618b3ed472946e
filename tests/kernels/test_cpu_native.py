"""Building and loading the CPU kernels: other compilers, other machines, and none at all."""

import copy
import ctypes
import shutil
import subprocess
import warnings

import pytest
import torch
import torch.nn.functional as F
from eight_bit_cases import Types, check_eight_bits
from layer_cases import Case, check_family
from model_cases import TinyResNet, assert_same, images, layers_of, tiny_resnet

import zeroskip as zs
from zeroskip._kernels.cpu import int8, library
from zeroskip._kernels.problem import Convolution, Pool
from zeroskip._kernels.rounding import prepare_rounding
from zeroskip._ops.rounding import rounding_plan
from zeroskip._runtime import cache, native

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"

# Reads blocks of memory, each after its size: the plan, the five tensors, and what the plan points to.
RUNNER = """
#include <stdio.h>
#include "kernels.c"
static int32_t alone(i64 begin, i64 end, i64 grain, Work work, void* job) {
  return work(begin, end, job), 0;
}
static char* block(i64* size) {
  if (!fread(size, 8, 1, stdin) || !*size) return NULL;
  char* memory = malloc(*size);
  return fread(memory, *size, 1, stdin) ? memory : NULL;
}
int main(int count, char** arguments) {
  i64 size, y_size;
  void *plan = block(&size), *in[4];
  for (int i = 0; i < 4; i++) in[i] = block(&size);
  void* y = block(&y_size);
  for (int i = 2; i < count; i++) *(void**)((char*)plan + atoi(arguments[i])) = block(&size);
  initialize(alone);
#define RUN(entry) if (!strcmp(arguments[1], #entry) && entry(plan, in[0], in[1], in[2], in[3], y)) return 1;
  RUN(run_layer) RUN(run_one_token) RUN(run_pool)
  return !fwrite(y, y_size, 1, stdout);
}
"""

CASES = [
    Case((1, 300), (70, 300), layout="standard", bias=True, activation="gelu"),
    Case((37, 90), (50, 90), layout="standard", scale=True, residual="standard", activation="silu"),
    Case((1, 20, 14, 14), (24, 20, 3, 3), Convolution(padding=(1, 1)), "standard", residual="standard"),
    Case((2, 3, 40, 40), (16, 3, 5, 5), Convolution((2, 2), (2, 2)), "standard", pool=Pool(3, 2, 1)),
    Case((3, 18, 9, 9), (20, 18, 3, 3), layout="channels_last", bias=True, activation="relu"),
]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def check_cases():
    for case in CASES:
        for density in (0.1, 0.5, 1):
            check_family("cpu", case, torch.rand(case.weight) < density, None, torch.float32, "cpu")


@pytest.fixture(autouse=True)
def _nothing_loaded():
    caches = library._load, int8.library._load, prepare_rounding, rounding_plan
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()
    native.instruction_set.cache_clear()


@pytest.fixture
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ZEROSKIP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)


@pytest.mark.usefixtures("_empty_cache")
@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", "no C compiler was found"),
        ("CC", "no-such-compiler", "could not be run"),
        ("CC", "'unclosed", "could not be run"),
        ("CC", "false", "false could not compile kernels.c"),
        ("CC", "true", "could not be run"),
    ],
)
def test_without_a_compiler_it_says_so_once_and_runs_dense(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    x, weight = torch.randn(5, 40), torch.randn(30, 40) * (torch.rand(30, 40) < 0.2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (5, 1):
            torch.testing.assert_close(zs.linear(x[:tokens], zs.pack(weight)), F.linear(x[:tokens], weight))
        with pytest.raises(zs.ZeroskipError, match=f"{cause}.*install GCC or Clang"):
            zs.linear(x, zs.pack(weight), kernel="cpu")
    assert [cause in str(each.message) for each in caught] == [True]


@pytest.mark.usefixtures("_empty_cache")
def test_without_a_compiler_a_model_runs_dense_and_explains_why(monkeypatch):
    monkeypatch.setenv("PATH", "")
    model = tiny_resnet()
    with pytest.warns(UserWarning, match="runs dense on this CPU"):
        fast = zs.accelerate(model, images())
    assert_same(fast, model, images())
    assert {layer.kernel for layer in layers_of(fast).values()} == {"dense"}
    assert any("no C compiler" in layer.reason for layer in layers_of(fast).values())


@pytest.mark.usefixtures("_empty_cache")
def test_without_a_compiler_int8_is_still_exact(monkeypatch):
    monkeypatch.setenv("PATH", "")
    x, weight = torch.randint(-127, 128, (5, 40)).float(), torch.randint(-127, 128, (30, 40)).float()
    x[:, 0], weight[:, 0], weight[:, 1::2] = 127, -127, 0  # Every scale is then 1.
    with pytest.warns(UserWarning, match="runs dense on this CPU"):
        assert torch.equal(zs.linear(x, zs.pack(weight, precision="int8")), F.linear(x, weight))


@needs("cc")
@pytest.mark.usefixtures("_empty_cache")
def test_a_library_is_compiled_again_only_if_it_changes_or_is_damaged(monkeypatch, tmp_path):
    source, header = tmp_path / "answer.c", tmp_path / "answer.h"
    source.write_text('#include "answer.h"\nint answer(void) { return ANSWER; }')
    compiled, compile_source = [], native._compile
    monkeypatch.setattr(native, "_compile", lambda *given: compiled.append(1) or compile_source(*given))

    def answer(value):
        header.write_text(f"#define ANSWER {value}\n")
        return native.load(source, native.BASELINE).answer()

    assert (answer(1), answer(1), len(compiled)) == (1, 1, 1)
    assert (answer(2), len(compiled)) == (2, 2)
    for entry in (cache.cache_folder() / "libraries").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert (answer(2), len(compiled)) == (2, 3)


@needs("cc")
@pytest.mark.parametrize(
    ("saved_on", "loaded_on"),
    [
        ("cpu", "cpu"),
        pytest.param("cuda", "cpu", marks=pytest.mark.gpu),
        pytest.param("cpu", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_file_moves_between_devices(tmp_path, saved_on, loaded_on):
    model, path = tiny_resnet(32).half(), tmp_path / "model.safetensors"
    fast = zs.accelerate(copy.deepcopy(model).to(saved_on), images().half().to(saved_on), goal="memory")
    zs.save(fast, path)
    loaded = zs.load(path, lambda: TinyResNet(32), device=loaded_on, dtype=torch.float32)
    assert any(layer.packed for layer in layers_of(loaded).values())
    assert_same(loaded, model.to(loaded_on), images().to(loaded_on), tolerance=1e-2)


@needs("clang")
def test_clang(monkeypatch):
    monkeypatch.setenv("CC", "clang -Wall -Werror")
    check_cases()
    for case in CASES:
        types = Types("int8", torch.float32, rounds_output=True)
        check_eight_bits("cpu", case, torch.rand(case.weight) < 0.1, None, types, "cpu")
    wide = Case((9, 300), (70, 300), layout="standard")
    check_eight_bits("cpu", wide, torch.ones(wide.weight), "dense", types, "cpu", input_zeros=0.5)


@needs(ARM_COMPILER, ARM_EMULATOR)
def test_neon_under_emulation(monkeypatch, tmp_path):
    runner = tmp_path / "runner"
    options = [each for each in native.options_for(native.NEON) if each != "-shared"]
    command = [ARM_COMPILER, *options, "-Wall", "-Werror", "-static", "-I", library.SOURCE.parent]
    subprocess.run([*command, "-xc", "-", "-o", runner], input=RUNNER, text=True, check=True)

    def memory(tensor):
        if tensor is None or not tensor.numel():
            return b""
        size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
        return ctypes.string_at(tensor.data_ptr(), size)

    def emulated_step(entry, kind, **fields):
        plan = kind(**{name: library._in_c(value) for name, value in fields.items() if value is not None})
        tables = {getattr(kind, name).offset: each for name, each in fields.items() if torch.is_tensor(each)}

        def step(x, epilogue, y):
            tensors = (x, *epilogue[:3], y)
            blocks = [bytes(plan), *map(memory, [*tensors, *tables.values()])]
            message = b"".join(len(block).to_bytes(8, "little") + block for block in blocks)
            y = subprocess.check_output([ARM_EMULATOR, runner, entry, *map(str, tables)], input=message)
            ctypes.memmove(tensors[-1].data_ptr(), y, len(y))

        return step

    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    native.instruction_set.cache_clear()
    monkeypatch.setattr(library, "_library", lambda: None)
    monkeypatch.setattr(library, "native_step", emulated_step)
    check_cases()
