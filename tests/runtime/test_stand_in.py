"""ZEROSKIP_ARCH, on GPUs that are only described."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from cached_attention_cases import operands
from command_line import run
from compile_checks import disassemble

import zeroskip as zs
from zeroskip._bench.environment import device_name
from zeroskip._formats import store
from zeroskip._kernels import FAMILIES, attention, layer_norm, problem
from zeroskip._kernels.cached_attention.gpu import GpuAttention
from zeroskip._kernels.cached_attention.storage import Heads, Storage
from zeroskip._ops import Operation, tuning
from zeroskip._ops.operation import describe
from zeroskip._runtime import nvrtc, triton_support
from zeroskip._runtime.gpu import Gpu, gpu_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
A100 = Gpu("A100", (8, 0), 108, 163 * 1024, 40 << 20)
AS_SM_86 = H100.standing_in_for("sm_86")


@pytest.fixture
def with_variable(monkeypatch):
    """PyTorch reports an H100."""
    sizes = {"shared_memory_per_block_optin": H100.shared_bytes, "L2_cache_size": H100.l2_bytes}
    card = SimpleNamespace(
        name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30, **sizes
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    gpu_of.cache_clear()
    yield lambda value: monkeypatch.setenv("ZEROSKIP_ARCH", value)
    gpu_of.cache_clear()


@pytest.mark.parametrize("value", ["", "sm_90", "sm_90a"])
def test_its_own_architecture_changes_nothing(with_variable, value):
    with_variable(value)
    assert gpu_of(CUDA) == H100


def test_only_instructions_and_shared_memory_change(with_variable):
    with_variable("sm_86")
    assert gpu_of(CUDA) == Gpu("H100 as sm_86", (8, 6), 132, 99 * 1024, 50 << 20, H100)
    assert device_name(CUDA) == "H100 as sm_86"


@pytest.mark.parametrize(
    ("card", "architecture", "target", "kilobytes"),
    [
        (H100, "sm_89", "sm_89 on sm_90", 99),
        (H100, "sm_120", "sm_90 on sm_90", 99),
        (A100, "sm_86", "sm_80 on sm_80", 99),
        (replace(A100, capability=(8, 9), shared_bytes=99 * 1024), "sm_80", "sm_80 on sm_89", 99),
    ],
)
def test_it_never_has_more_than_the_card(card, architecture, target, kilobytes):
    gpu = card.standing_in_for(architecture)
    assert (gpu.code_target, gpu.shared_bytes, gpu.is_hopper) == (target, 1024 * kilobytes, False)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_120"])
def test_a_card_refuses_what_it_lacks_the_instructions_of(architecture):
    with pytest.raises(zs.ZeroskipError, match=r"A100 \(sm_80\) lacks"):
        A100.standing_in_for(architecture)


def test_doctor_names_it_and_stops_at_a_bad_value(with_variable, monkeypatch):
    monkeypatch.setattr("zeroskip._cli.doctor.FAMILIES", {})
    with_variable("8.6")
    finished = run("doctor --device cpu")
    assert finished.code == 1
    assert "ZEROSKIP_ARCH is '8.6'. Use one of sm_75, sm_80, sm_86" in finished.errors
    with_variable("sm_86")
    assert "ZEROSKIP_ARCH it stands in for sm_86, with 99 KB" in run("doctor --device cpu --json").output


@pytest.mark.usefixtures("untraced")
def test_explain_names_it(monkeypatch):
    fast = zs.accelerate(torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.ones(2, 8), compile=False)
    for gpu in (H100, AS_SM_86):
        monkeypatch.setattr("zeroskip._graph.explanation.gpu_of", lambda _, gpu=gpu: gpu)
        assert ("it runs on H100" in str(zs.explain(fast))) == (gpu is AS_SM_86)


def test_its_timings_are_kept_apart(monkeypatch):
    weight = store(torch.randn(8, 8))
    layer, keys = describe(Operation(), torch.ones(2, 8), weight), set()
    for gpu in (H100, AS_SM_86, H100.standing_in_for("sm_89")):
        monkeypatch.setattr(problem, "gpu_of", lambda _, gpu=gpu: gpu)
        keys.add(tuning._key(FAMILIES["dense"], layer, weight))
    assert len(keys) == 3


def test_cuda_is_compiled_for_the_other_card_and_assembled_for_this_one():
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    variant = layer_norm.layer_norm_variant(torch.half, 4)
    own, other = (disassemble(nvrtc.cubin(variant, gpu.code_target)) for gpu in (H100, AS_SM_86))
    assert re.search(r"\.target\s+sm_90\b", other)
    assert "ACQBULK" in own  # Hopper's wait for the kernel before.
    assert "ACQBULK" not in other


@pytest.fixture
def compiled(monkeypatch):
    """What Triton would launch on an H100."""
    triton = pytest.importorskip("triton")
    target, found = triton.backends.compiler.GPUTarget("cuda", 90, 32), []
    driver = Mock(get_current_target=lambda: target, get_current_device=lambda: "H100")
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton_support, "limit_carveout", Mock())
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **named):
        found.append(launch(kernel, *arguments, warmup=True, **named))
        return found[-1]

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return found


def attend(monkeypatch, gpu):
    monkeypatch.setattr(attention, "gpu_of", lambda _: gpu)
    x = torch.empty(2, 64, 16).half()
    attention.launch_attention(x, x.mT, x, [], 0.5, x)


def attend_to_a_prompt(monkeypatch, gpu):
    heads = Heads(4, 2, 16, 0.1)
    GpuAttention(Storage([heads], torch.half, CPU), gpu).prompt(0, operands(heads, 32, 16, torch.half, "cpu"))


def multiply_vectors(monkeypatch, gpu):
    from zeroskip._kernels.vector.portable import Portable

    monkeypatch.setattr(problem, "gpu_of", lambda _: gpu)
    x, weight = torch.ones(64, 64).half(), store(torch.ones(64, 64).half(), "vector:64")
    Portable(64, 32, 4, 2, 1).prepare(describe(Operation(), x, weight), weight)(x, problem.NO_EPILOGUE, x)


@pytest.mark.parametrize("call", [attend, attend_to_a_prompt, multiply_vectors])
def test_triton_uses_no_wgmma(compiled, monkeypatch, call):
    call(monkeypatch, AS_SM_86)
    assert "mma.sync" in compiled[-1].asm["ptx"]
    assert not any("wgmma" in each.asm["ptx"] for each in compiled)
    triton_support.limit_carveout.assert_called()


def test_triton_uses_wgmma_on_hopper_itself_and_not_as_blackwell(compiled, monkeypatch):
    for gpu in (H100, H100.standing_in_for("sm_120")):
        attend(monkeypatch, gpu)
    assert ["wgmma" in each.asm["ptx"] for each in compiled] == [True, False]


def test_a_triton_kernel_that_would_not_fit_the_other_card_raises(compiled, monkeypatch):
    with pytest.raises(RuntimeError, match="bytes of shared memory, and H100 as sm_86 has 64"):
        attend(monkeypatch, replace(AS_SM_86, shared_bytes=64))
