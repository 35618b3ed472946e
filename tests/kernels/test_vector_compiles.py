"""Every vector kernel compiles for the GPUs that it serves, with no GPU here."""

import pytest
import torch
from compile_checks import assert_compiles_cleanly
from layer_cases import vector_mask

from zeroskip._formats import store
from zeroskip._kernels.epilogue import epilogue_variant
from zeroskip._kernels.epilogue.realign import REALIGN
from zeroskip._kernels.problem import ACTIVATIONS, Convolution, Problem
from zeroskip._kernels.staging import buffer
from zeroskip._kernels.vector.banded import banded_configs
from zeroskip._kernels.vector.clustered import clustered_configs
from zeroskip._kernels.vector.direct import direct_configs
from zeroskip._kernels.vector.gathered import gathered_configs
from zeroskip._kernels.vector.groups import groups_of
from zeroskip._kernels.vector.pipelined import byte_configs, pipelined_configs, pooling_configs
from zeroskip._kernels.vector.portable import portable_configs
from zeroskip._kernels.vector.streamed import streamed_configs
from zeroskip._kernels.vector.unfolded import unfold_variant
from zeroskip._model.rounding import FP8
from zeroskip._runtime.gpu import Gpu

LENGTHS = (16, 32, 64, 128)
SMALLEST_SHARED_MEMORY = 99 * 1024
A10 = Gpu("A10", (8, 6), 72, SMALLEST_SHARED_MEMORY, 6 << 20)


def conv_problem(dtype=torch.float16, activation="relu", **options):
    x, y = buffer((8, 64, 14, 14), "feature_major"), buffer((8, 128, 14, 14), "feature_major")
    convolution = Convolution((1, 1), (1, 1))
    return Problem(x, y, dtype, torch.device("cpu"), (3, 3), convolution, activation=activation, **options)


@pytest.mark.parametrize(
    "config",
    [each for length in LENGTHS for each in (*pipelined_configs(length), *pooling_configs(length))],
    ids=str,
)
def test_pipelined(config):
    assert_compiles_cleanly(config.variant(conv_problem()), "sm_90a", "HGMMA")


@pytest.mark.parametrize(
    "config", [each for length in (8, 16, 32) for each in streamed_configs(length)], ids=str
)
def test_streamed(config):
    assert config.stages >= 4
    assert_compiles_cleanly(config.variant(conv_problem()), "sm_90a", "HGMMA")


@pytest.mark.parametrize("config", banded_configs(8), ids=str)
def test_banded(config):
    assert_compiles_cleanly(config.variant(conv_problem()), "sm_90a", "HGMMA.SP")


@pytest.mark.parametrize("config", [clustered_configs(64)[0], clustered_configs(128)[-1]], ids=str)
def test_clustered(config):
    assert_compiles_cleanly(config.variant(conv_problem()), "sm_90a", "HMMA.16816")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("length", [2, 4, 8, *LENGTHS])
def test_direct(length, architecture):
    for config in direct_configs(length):
        # To stay at 64 registers, the assembler may park two words on the stack across the loop.
        assert_compiles_cleanly(config.variant(conv_problem()), architecture, "HMMA.16816", stack_bytes=8)


@pytest.mark.parametrize(
    ("config", "dtype", "output", "instruction"),
    [
        (byte_configs(64, 16)[0], torch.int8, torch.int8, "F2IP.S8.F32.NTZ.RELU"),
        (byte_configs(128, 8)[-1], FP8, torch.float32, "QGMMA"),
    ],
    ids=["int8", "fp8"],
)
def test_pipelined_in_eight_bits(config, dtype, output, instruction):
    assert_compiles_cleanly(config.variant(conv_problem(dtype, output_dtype=output)), "sm_90a", instruction)


@pytest.mark.parametrize(
    ("dtype", "architecture", "instruction"), [(torch.int8, "sm_80", "IMMA"), (FP8, "sm_89", "QMMA")]
)
def test_direct_in_eight_bits(dtype, architecture, instruction):
    assert_compiles_cleanly(direct_configs(64)[0].variant(conv_problem(dtype)), architecture, instruction)


@pytest.mark.parametrize("length", [4, 32, 64])
def test_gathered(length, monkeypatch):
    monkeypatch.setattr("zeroskip._kernels.problem.gpu_of", lambda device: A10)
    assert all(
        config.stages(conv_problem()) >= 2 for each in (8, *LENGTHS) for config in gathered_configs(each)
    )
    assert_compiles_cleanly(gathered_configs(length)[0].variant(conv_problem()), "sm_86", "HMMA.16816")


def test_realign():
    assert_compiles_cleanly(REALIGN, "sm_80", "STG.E.128")


def test_unfold():
    assert_compiles_cleanly(unfold_variant(conv_problem()), "sm_90a", "STG.E")


@pytest.mark.parametrize("activation", ACTIVATIONS[2:])
def test_bfloat16_and_smooth_activations(activation):
    problem = conv_problem(torch.bfloat16, activation)
    assert_compiles_cleanly(pipelined_configs(64)[0].variant(problem), "sm_90a", "F32.BF16")
    assert_compiles_cleanly(streamed_configs(32)[0].variant(problem), "sm_90a", "F32.BF16")
    assert_compiles_cleanly(direct_configs(64)[0].variant(problem), "sm_80", "F32.BF16")


@pytest.mark.parametrize(
    ("dtype", "architecture"),
    [(torch.float16, "sm_75"), (torch.bfloat16, "sm_80"), (torch.float32, "sm_90a")],
)
def test_epilogue(dtype, architecture):
    assert_compiles_cleanly(epilogue_variant(conv_problem(dtype)), architecture, "STG.E.128")


def compile_portable(config, problem, length, capability):
    """Compiles the call that the launcher would make."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    from zeroskip._kernels.vector.portable_kernel import gather_product as kernel

    shape = (128, 64, 3, 3)
    weight = store(torch.randn(shape) * vector_mask(shape, length, 0.25), f"shuffled:{length}")
    x = torch.empty(8, dtype=problem.dtype)
    arguments = config.arguments(problem, groups_of(problem, weight)._replace(values=x))
    bias, *scales = (x.float(),) * 5 if problem.is_eight_bit else (x, None, None, None, None)
    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(x, x.float(), bias, x, x, *scales, **arguments)
    options, *description = kernel._pack_args(backend, arguments, *bound)
    return triton.compile(triton.compiler.ASTSource(kernel, *description), target, options.__dict__)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.float16, 128), (torch.bfloat16, 16), (torch.float32, 64), (torch.float16, 4)]
)
def test_portable(capability, dtype, length):
    problem = conv_problem(dtype, allow_tf32=dtype == torch.float32)
    for config in portable_configs(length, dtype.itemsize):
        compiled = compile_portable(config, problem, length, capability)
        assert "mma" in compiled.asm["ptx"]
        if config.run > 1:
            assert "cp.async.cg" in compiled.asm["ptx"]
        if capability == 80:
            assert compiled.metadata.shared <= SMALLEST_SHARED_MEMORY
