"""Every kernel's launch is built and run against a mocked driver, on GPUs that are only described."""

import ctypes
import struct
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from cached_attention_cases import operands
from compile_checks import assert_compiles_with_nvrtc_12, has_nvrtc_12
from layer_cases import in_layout

import zeroskip as zs
from zeroskip import _kernels
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES, batch_norm, cuda, layer_norm, mma, staged_launches
from zeroskip._kernels.cached_attention.gpu import GpuAttention
from zeroskip._kernels.cached_attention.storage import Heads, Storage
from zeroskip._kernels.csr.decode import Decode
from zeroskip._kernels.csr.gaps import Gaps
from zeroskip._kernels.csr.scattered import Scattered
from zeroskip._kernels.csr.token_major import TokenMajor
from zeroskip._kernels.dense import MatrixProduct
from zeroskip._kernels.depthwise.depthwise import Depthwise
from zeroskip._kernels.ecr import listed, masked, resident, tiled
from zeroskip._kernels.mma.warp import Warp
from zeroskip._kernels.mma.warpgroup import Warpgroup
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Pool, Problem
from zeroskip._kernels.rounding import prepare_rounding
from zeroskip._kernels.scnn.scatter import Scatter
from zeroskip._kernels.staging import buffer
from zeroskip._kernels.stem.stem import Stem
from zeroskip._kernels.tetris.gathered import Gathered
from zeroskip._kernels.tokenwise.gpu import prepare_on_gpu, split_for, variant_of
from zeroskip._kernels.tokenwise.rows import Formula, Rounding, Rows
from zeroskip._kernels.unstructured import direct as unstructured
from zeroskip._kernels.unstructured.tiled import Mapping, Tiled
from zeroskip._kernels.vector import gathered
from zeroskip._kernels.vector.banded import Banded
from zeroskip._kernels.vector.clustered import Clustered
from zeroskip._kernels.vector.direct import Direct
from zeroskip._kernels.vector.pipelined import Pipelined
from zeroskip._kernels.vector.streamed import Streamed
from zeroskip._kernels.vector.unfolded import Unfolded
from zeroskip._ops import Operation, refusals
from zeroskip._ops.operation import describe, output_shape, output_strides
from zeroskip._ops.tuning import choose
from zeroskip._runtime import launch, nvrtc, tensor_map
from zeroskip._runtime.arguments import Long, lay_out, parameter_bytes
from zeroskip._runtime.gpu import Gpu
from zeroskip._runtime.triton_support import why_no_triton

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
A100 = Gpu("A100", (8, 0), 108, 163 * 1024, 40 << 20)
CPU = torch.device("cpu")

TOKEN, TOKENS, IMAGES, ODD_IMAGES = (1, 128), (64, 128), (8, 64, 8, 8), (3, 64, 8, 8)
PIPELINED = Pipelined(32, 64, 1, 128, 2)
SCALAR_TILES = Tiled(Mapping(False, 32, 2, 1), (1, 8, 8), 4, 1, 16)
VECTOR_TILES = Tiled(Mapping(True, 8, 1, 1), (8, 1, 8), 4, 1, 16)

# Family, pattern, input, its layout and the configuration.
ON_ANY_GPU = {
    "vector/direct.cu": ("vector", "vector:32", TOKENS, "standard", Direct(32, 32, 1, 4, 1)),
    "vector/gathered.cu": ("vector", "vector:32", TOKENS, "standard", gathered.Gathered(32, 64, 32, 32, 2)),
    "mma/direct.cu": ("two_four", "2:4", TOKENS, "standard", mma.direct.Direct(16, 8, 4, 1)),
    "mma/tiled.cu": ("two_four", "2:4", TOKENS, "standard", mma.tiled.Tiled(64, 64, 16)),
    "mma/warp.cu": ("two_four", "2:4", TOKENS, "standard", Warp(16, 8, 1, 1, 8, 3)),
    "csr/decode.cu": ("csr", "unstructured", TOKEN, "standard", Decode(8, 1, 3, 8, 2)),
    "csr/gaps.cu": ("csr", "unstructured", TOKEN, "standard", Gaps(4, 3, 2)),
    "csr/scattered.cu": ("csr", "unstructured", TOKEN, "standard", Scattered(8, 16, 2)),
    "csr/token_major.cu": ("csr", "unstructured", TOKENS, "standard", TokenMajor()),
    "tetris/gathered.cu": ("tetris", "unstructured", IMAGES, "standard", Gathered((1, 2), 1, 1, 1)),
    "unstructured/direct.cu": ("tetris", "unstructured", IMAGES, "standard", unstructured.Direct(1, 8, 1)),
    "unstructured/tiled.cu": ("tetris", "unstructured", IMAGES, "standard", SCALAR_TILES),
    "unstructured/tiled.cu in cells": ("tetris", "unstructured", IMAGES, "feature_major", VECTOR_TILES),
    "unstructured/unpack.cu": ("dense", "unstructured", TOKENS, "standard", MatrixProduct()),
    "ecr/listed.cu": ("ecr", "dense", IMAGES, "standard", listed.Listed(1, 8, 4, 1, 1)),
    "ecr/masked.cu": ("ecr", "dense", IMAGES, "standard", masked.Masked(masked.SHAPES[-1], (1, 1), 4, 1)),
    "ecr/resident.cu": ("ecr", "dense", TOKENS, "standard", resident.Resident(1, 8, 1, 8, 1)),
    "ecr/tiled.cu": ("ecr", "dense", IMAGES, "standard", tiled.Tiled(tiled.SHAPES[0], 1, 1, 4, 1, 16)),
    "scnn/scatter.cu": ("scnn", "unstructured", IMAGES, "standard", Scatter(4, 4, 32, 16, 1, 2)),
    "stem/stem.cu": ("stem", "dense", (8, 3, 8, 8), "standard", Stem(4, 8)),
    "depthwise/depthwise.cu": ("depthwise", "dense", IMAGES, "channels_last", Depthwise(2, 7)),
}
ON_HOPPER = {
    "vector/pipelined.cu": ("vector", "vector:32", TOKENS, "feature_major", PIPELINED),
    "epilogue/realign.cu": ("vector", "vector:32", ODD_IMAGES, "feature_major", Unfolded(PIPELINED, True)),
    "vector/unfold.cu": ("vector", "vector:32", ODD_IMAGES, "feature_major", Unfolded(PIPELINED)),
    "vector/clustered.cu": ("vector", "vector:64", TOKEN, "standard", Clustered(64, 1, 2)),
    "vector/banded.cu": ("clasp", "vector:8", TOKENS, "feature_major", Banded(8, 64, 5)),
    "vector/streamed.cu": ("vector", "vector:32", TOKENS, "feature_major", Streamed(32, 128, 64, 128, 2, 2)),
    "mma/warpgroup.cu": ("two_four", "2:4", TOKENS, "standard", Warpgroup(64, 16, blocks=2)),
}


class Driver:
    """Compiles for real, and notes each launch's kernel and the bytes that the driver would copy.

    The first variant of each source that an H100 loads is also compiled with NVRTC 12.8.
    """

    compiled_with_nvrtc_12: ClassVar = set()

    def __init__(self, gpu, monkeypatch):
        if reason := nvrtc.why_unavailable():
            pytest.skip(reason)
        self.gpu, self.launches = gpu, []
        for module in (
            "_kernels.problem",
            "_kernels.layer_norm",
            "_kernels.tokenwise.gpu",
            "_runtime.launch",
        ):
            monkeypatch.setattr(f"zeroskip.{module}.gpu_of", lambda device: gpu)
        for module in (cuda, launch, staged_launches):
            monkeypatch.setattr(module, "current_stream", lambda index: 0)
        monkeypatch.setattr(staged_launches, "current_device", lambda: None)
        monkeypatch.setattr(staged_launches, "allocate", lambda size, stream: 512)
        monkeypatch.setattr(staged_launches, "free", lambda address: None)
        monkeypatch.setattr(tensor_map, "_map", lambda *shape: lambda address: tensor_map.NO_TENSOR)
        monkeypatch.setattr(nvrtc, "precompile", lambda variants, architecture: None)
        monkeypatch.setattr(launch, "_load", self._load)
        monkeypatch.setattr("cuda.bindings.driver.cuLaunchKernelEx", self._launch)

    def _load(self, variant, entry, device):
        size = parameter_bytes(nvrtc.cubin(variant, self.gpu.architecture), entry)
        assert size is not None
        if self.gpu == H100 and has_nvrtc_12() and variant.source not in self.compiled_with_nvrtc_12:
            assert_compiles_with_nvrtc_12(variant, H100.architecture)
            self.compiled_with_nvrtc_12.add(variant.source)
        return (f"{variant.source.parent.name}/{variant.source.name}", entry, size), size

    def _launch(self, config, function, table, extra):
        source, entry, size = function
        self.launches.append(
            (source, entry, ctypes.string_at(ctypes.c_void_p.from_address(table).value, size))
        )
        return (0,)


def forget_plans():
    """They are cached by problem, and a described GPU's problems look like the CPU's."""
    for name, module in list(sys.modules.items()):
        if name.startswith("zeroskip._kernels.") and not name.endswith(".library"):
            for each in vars(module).values():
                if getattr(each, "__module__", None) == name and hasattr(each, "cache_clear"):
                    each.cache_clear()


@pytest.fixture
def driver_of(monkeypatch):
    forget_plans()
    yield lambda gpu: Driver(gpu, monkeypatch)
    forget_plans()


def run(family, pattern, shape, layout, config, /, **options):
    is_linear, groups = len(shape) == 2, shape[1] if family == "depthwise" else 1
    weight = torch.randn((64, shape[1]) if is_linear else (64, shape[1] // groups, 3, 3)).half()
    if pattern != "dense":
        weight *= zs.mask(weight, pattern, None if pattern == "2:4" else 0.75)
    weight, x = store(weight, pattern), in_layout(torch.randn(shape).half(), layout)
    operation = Operation(None if is_linear else Convolution(padding=(1, 1), groups=groups), **options)
    y_shape = output_shape(operation, x, weight.shape)
    y = x.new_empty_strided(y_shape, output_strides(operation, x, y_shape))
    FAMILIES[family].prepare(describe(operation, x, weight), weight, config)(x, NO_EPILOGUE, y)


def test_nvrtc_12_would_tell_of_a_source_that_does_not_compile(tmp_path):
    if not has_nvrtc_12():
        pytest.skip("`make test` installs NVRTC 12.8")
    (source := tmp_path / "newer.cu").write_text("static_assert(__CUDACC_VER_MAJOR__ > 12);")
    with pytest.raises(AssertionError, match="static assertion failed"):
        assert_compiles_with_nvrtc_12(nvrtc.Variant.of(source), "sm_90a")


def test_every_kernel_has_a_case():
    folder = Path(_kernels.__file__).parent
    sources = {path.relative_to(folder).as_posix() for path in folder.rglob("*.cu")}
    assert sources - {*ON_ANY_GPU, *ON_HOPPER} == {
        "batch_norm/terms.cu",
        "cached_attention/step.cu",
        "epilogue/epilogue.cu",
        "layer_norm/layer_norm.cu",
        "rounding/rounding.cu",
        "tokenwise/tokenwise.cu",
        "tokenwise/transposing.cu",
    }


@pytest.mark.parametrize(
    ("gpu", "name"),
    [*((H100, name) for name in ON_ANY_GPU | ON_HOPPER), *((A100, name) for name in ON_ANY_GPU)],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_kernel_takes_the_arguments_that_it_is_given(driver_of, gpu, name):
    driver = driver_of(gpu)
    run(*(ON_ANY_GPU | ON_HOPPER)[name])
    assert name.split()[0] in [source for source, _, _ in driver.launches]


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(
    ("entry", "shape", "options"),
    [
        ("transpose", TOKENS, {}),
        ("stream", IMAGES, {}),
        ("pool", IMAGES, {"pool": Pool(3, 2, 1)}),
        ("pool_extremes", IMAGES, {"pool": Pool(3, 2, 1), "layout": "feature_major"}),
    ],
)
def test_each_epilogue_kernel_does(driver_of, gpu, entry, shape, options):
    driver = driver_of(gpu)
    run("vector", "vector:32", shape, "standard", gathered.Gathered(32, 64, 32, 32, 2), **options)
    assert driver.launches[-1][:2] == ("epilogue/epilogue.cu", entry)


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_layer_norm_does(driver_of, gpu):
    driver = driver_of(gpu)
    layer_norm.prepare_layer_norm(64, 256, (64, 1), 1, torch.half, CPU)(16, 32, 48, 64)
    ((_, _, arguments),) = driver.launches
    assert arguments.startswith(struct.pack("6q2if", 16, 32, 48, 64, 64, 1, 64, 256, 1.0))


@pytest.mark.parametrize(
    ("shape", "entries"), [((4, 512, 1, 1), ["kernel"]), ((2, 512, 64, 64), ["clear", "measure", "divide"])]
)
def test_rounding_does(driver_of, shape, entries):
    driver, place = driver_of(H100), buffer(shape, "channels_last")
    problem = Problem(place, place, torch.half, CPU, output_dtype=torch.int8)
    prepare_rounding(problem, False)(*torch.ones(4, 1))
    assert [entry for _, entry, _ in driver.launches] == entries


@pytest.mark.parametrize(
    ("gpu", "formula", "rounding", "y", "source"),
    [
        (
            H100,
            Formula("gate", torch.half, "silu"),
            Rounding(torch.int8, False, "standard"),
            None,
            "tokenwise",
        ),
        (A100, Formula("rms_norm", torch.half), None, (4096, 1), "tokenwise"),
        (H100, Formula("rms_norm", torch.half), None, (1, 2048), "transposing"),
    ],
)
def test_norms_and_gates_do_and_compile_at_once(driver_of, monkeypatch, gpu, formula, rounding, y, source):
    driver, batches = driver_of(gpu), []
    monkeypatch.setattr(nvrtc, "precompile", lambda variants, _: batches.append(set(variants)))
    places = (4096, 0), (4096, 0) if rounding else None, y, rounding and (4096, 1)
    rows = Rows(formula, rounding, CPU, torch.half, None, True, 64, 1, 4096, *places)
    prepare_on_gpu(rows)(*[16] * 8)
    assert {each[:2] for each in driver.launches} == {(f"tokenwise/{source}.cu", "kernel")}
    for tokens in (1, 2, 16, 17, 64, 133, 5000):
        assert variant_of(rows, split_for(rows._replace(height=tokens), gpu).runs) in batches[0]


@pytest.mark.parametrize("gpu", [H100, A100], ids=lambda gpu: gpu.name)
def test_cached_attention_does(driver_of, gpu):
    driver, heads = driver_of(gpu), Heads(4, 2, 64, 0.5, window=9)
    given = *operands(heads, 1, 0, torch.half, CPU), None, None
    GpuAttention(Storage([heads], torch.half, CPU), gpu).step(0, torch.tensor([[0]]), given)
    ((source, _, arguments),) = driver.launches
    assert source == "cached_attention/step.cu"
    assert struct.unpack_from("2fi", arguments, 27 * 8) == (0.5, 0, 9)


def test_batch_norm_does(driver_of, monkeypatch):
    driver, (mean, variance) = driver_of(H100), torch.ones(2, 8)
    monkeypatch.setattr(batch_norm, "gpu_of", lambda _: H100)
    batch_norm.prepare_terms([mean, variance, None, None, None] * 65, [0.5] * 65)(torch.empty(2 * 8 * 65))
    _, (_, _, last) = driver.launches
    assert last[16:72] == struct.pack(
        "5Q2ifI", mean.data_ptr(), variance.data_ptr(), 0, 0, 0, 8, 512, 0.5, 10
    )


def test_a_gpu_that_nvrtc_does_not_know_gets_no_code_meant_for_hopper(driver_of):
    driver = driver_of(Gpu("Unknown", (9, 1), 132, 227 * 1024, 50 << 20))
    run(*ON_ANY_GPU["unstructured/tiled.cu in cells"])
    assert driver.launches


@pytest.mark.parametrize(
    ("compiler", "cause"), [(None, "no C"), ("gone", "cannot run"), ("false", "Python.h")]
)
def test_without_a_c_compiler_triton_is_passed_over(driver_of, monkeypatch, request, compiler, cause):
    pytest.importorskip("triton")
    driver_of(A100)
    monkeypatch.setattr(FAMILIES["cpu"], "refusal", lambda *_: "the layer is on a GPU")
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    why_no_triton.cache_clear()
    request.addfinalizer(why_no_triton.cache_clear)
    dense, x = torch.randn(128, 128), torch.empty(4096, 128)
    weight = store(dense * zs.mask(dense, "vector:64", 0.75), "vector:64")
    assert cause in refusals(Operation(), x, weight)["vector"]
    assert choose(describe(Operation(), x, weight), weight, None)[0].name == "dense"
    weight = weight.to(torch.half)
    _, config = choose(describe(Operation(), x.half(), weight), weight, "vector")
    assert type(config).__module__.endswith("gathered")


@pytest.mark.parametrize("size", [24, 36])
def test_arguments_of_another_size_are_refused(driver_of, size):
    driver_of(A100)
    variant = layer_norm.layer_norm_variant(torch.half, 4)
    with pytest.raises(RuntimeError, match=f"takes 64 bytes of arguments, not {32 + size}"):
        launch.Launch(variant, CPU, blocks=1, threads=32, pointers=4, fixed=bytes(size))


def test_fields_lie_as_in_a_c_struct():
    tensor = torch.ones(1)
    expected = struct.pack("=i4xQQqif2s", -1, tensor.data_ptr(), 0, 2**40, 1, 0.5, b"ab")
    assert lay_out(-1, tensor, None, Long(2**40), True, 0.5, b"ab") == expected
