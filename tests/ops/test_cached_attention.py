import pytest
import torch
from cached_attention_cases import (
    Checker,
    check_generation,
    operands,
    poisoned,
    prompt_passes,
    random_heads,
    reserve_poisoned,
    step_runs,
)

from zeroskip import ZeroskipError
from zeroskip._kernels.cached_attention import cpu
from zeroskip._ops.cached_attention import MOST_SEGMENTS, Heads, KeyValueCache, Segment, refusal
from zeroskip._runtime import native

SMALL, LLAMA = Heads(4, 2, 8, 0.3), Heads(32, 8, 128, 128**-0.5)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("seed", range(24))
def test_any_layer_on_a_cpu(seed):
    dtype = [torch.float32, torch.bfloat16, torch.float32, torch.float64][seed % 4]
    check_generation(random_heads(seed), dtype, "cpu", seed, longest=100)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_any_layer_on_a_gpu(seed):
    dtype = [torch.bfloat16, torch.float16, torch.float32][seed % 3]
    check_generation(random_heads(seed), dtype, "cuda", seed, longest=700)


def test_the_step_is_in_c_and_its_threads_change_nothing():
    heads, results, threads = Heads(9, 3, 64, 0.125), [], torch.get_num_threads()
    cache = KeyValueCache([heads], torch.float32, "cpu")
    assert isinstance(cache._attention, cpu.CpuAttention)
    cache.reserve([900])
    cache._storage.memory.normal_()
    given = operands(heads, 1, 64, torch.float32, "cpu")
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(cache.attend_step(0, torch.tensor([[899]]), *given))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_a_cpu_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu, "_load", cpu._load.__wrapped__)
    assert cpu._load(native.instruction_set()) is None
    check_generation(SMALL, torch.float32, "cpu", 0, longest=20)


@pytest.mark.parametrize("device", DEVICES)
def test_nan_stays_in_its_sequence(device):
    dtype = torch.bfloat16
    cache = KeyValueCache([LLAMA], dtype, device)
    reserve_poisoned(cache, [4, 4, 4])
    cache.schedule([Segment(each, 0, 3) for each in range(3)])
    given = operands(LLAMA, 9, 128, dtype, device)
    for each in given:
        each[..., 3:6, :] = torch.nan
    assert (
        cache.attend_prompt(0, *given).isnan().any((0, 2, 3)).tolist()
        == [False] * 3 + [True] * 3 + [False] * 3
    )
    out = cache.attend_step(0, torch.full((1, 3), 3, device=device), *operands(LLAMA, 3, 128, dtype, device))
    assert out.isnan().any((0, 2, 3)).tolist() == [False, True, False]


@pytest.mark.gpu
def test_graphs_outlive_the_memory_and_the_schedule():
    dtype, graphs = torch.float16, [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    assert refusal([LLAMA], dtype, "cuda") is None
    cache, positions = KeyValueCache([LLAMA], dtype, "cuda"), torch.zeros(1, 4, dtype=torch.int64).cuda()
    inputs = [operands(LLAMA, tokens, 128, dtype, "cuda") for tokens in (512, 4)]
    calls = lambda: cache.attend_prompt(0, *inputs[0]), lambda: cache.attend_step(0, positions, *inputs[1])
    outputs, earlier = [], []
    for graph, call in zip(graphs, calls, strict=True):
        assert not call().any()
        with torch.cuda.graph(graph):
            outputs.append(call())

    def replay(which, runs):
        given = poisoned(operands(LLAMA, inputs[which][0].shape[2], 128, dtype, "cuda"), runs)
        torch._foreach_copy_(inputs[which], given)
        graphs[which].replay()
        checker.check(outputs[which], runs, given)

    for prompts in ([300], [5, 5000, 63], [3] * MOST_SEGMENTS, [64, 1]):
        lengths, checker = [each + 2 for each in prompts], Checker(LLAMA, dtype)
        earlier.append(cache._storage.memory)  # So that the new memory lies elsewhere.
        reserve_poisoned(cache, lengths)
        for runs in prompt_passes(prompts, 512):
            cache.schedule(list(runs.values()))
            replay(0, runs)
        for step in range(3):
            places = [each + step for each in [*prompts, 0, 0, 0][:4]]
            positions.copy_(torch.tensor([places]))
            replay(1, step_runs(places, lengths))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [LLAMA, Heads(7, 1, 64, 0.3), Heads(2, 1, 256, 0.1, 7000, 5.0)])
def test_steps_that_follow_at_once_see_each_others_entries(heads):
    """Each launch may start before the one ahead has ended, and many blocks share these positions."""
    dtype, start, steps = torch.float16, 9000, 8
    cache, checker = KeyValueCache([heads], dtype, "cuda"), Checker(heads, dtype)
    reserve_poisoned(cache, [start + steps])
    entries = cache._storage.part(0, 0)[:, :, :start].normal_()
    checker.exact.entries[0], checker.rounded.entries[0] = entries.double(), entries.clone()
    inputs = [operands(heads, 1, heads.size, dtype, "cuda") for _ in range(steps)]
    positions, graph = (
        torch.arange(start, start + steps, device="cuda").view(-1, 1, 1),
        torch.cuda.CUDAGraph(),
    )
    cache.attend_step(0, -positions[0], *inputs[0])
    with torch.cuda.graph(graph):
        outputs = [cache.attend_step(0, at, *given) for at, given in zip(positions, inputs, strict=True)]
    graph.replay()
    for step, (out, given) in enumerate(zip(outputs, inputs, strict=True)):
        checker.check(out, {0: Segment(0, start + step, 1)}, given)


@pytest.mark.gpu
def test_offsets_have_64_bits():
    dtype, lengths = torch.bfloat16, [2**24, 80]
    heads = Heads(4, 1, 128, 0.1)
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB of GPU memory")
    cache, checker = KeyValueCache([heads], dtype, "cuda"), Checker(heads, dtype)
    cache.reserve(lengths)
    cache.schedule([Segment(1, 0, 79)])
    given = operands(heads, 79, 0, dtype, "cuda")
    checker.check(cache.attend_prompt(0, *given), {0: Segment(1, 0, 79)}, given)
    given = operands(heads, 2, 0, dtype, "cuda")
    out = cache.attend_step(0, torch.tensor([[-1, 79]]).cuda(), *given)
    checker.check(out, {1: Segment(1, 79, 1)}, given)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_without_memory_is_empty_and_usable(device):
    dtype = torch.bfloat16
    with torch.inference_mode():
        cache = KeyValueCache([LLAMA], dtype, device)
        cache.reserve([3, 4])
    assert cache._storage.memory.nbytes == 7 * 2 * 8 * 128 * 2
    with pytest.raises(torch.OutOfMemoryError):
        cache.reserve([2**46])
    given, positions = operands(LLAMA, 1, 128, dtype, device), torch.tensor([[0]], device=device)
    assert not cache.attend_step(0, positions, *given).any()
    cache.reserve([1])
    assert torch.equal(cache.attend_step(0, positions, *given)[0, 0, ::4], given[2][0, :, 0])


def test_what_does_not_fit_is_refused():
    cache, position = KeyValueCache([SMALL], torch.float32, "cpu"), torch.tensor([[0]])
    cache.reserve([5])
    q, k, v, cos, sin = operands(SMALL, 1, 8, torch.float32, "cpu")
    for given in [
        (q, k, v[..., :4]),
        (q, k.half(), v),
        (q, k, v, cos),
        (q, k, v, cos[..., 1:], sin[..., 1:]),
    ]:
        with pytest.raises(ZeroskipError, match="cannot attend to"):
            cache.attend_step(0, position, *given)
    with pytest.raises(ZeroskipError, match="int32"):
        cache.attend_step(0, position.int(), q, k, v)
    for segment in [Segment(1, 0, 1), Segment(0, 3, 3), Segment(0, -1, 2)]:
        with pytest.raises(ZeroskipError, match="no room"):
            cache.schedule([segment])
    with pytest.raises(ZeroskipError, match="up to 1024 sequences"):
        cache.reserve([1] * 1025)
    with pytest.raises(ZeroskipError, match="each key head"):
        KeyValueCache([Heads(3, 2, 8, 1.0)], torch.float32, "cpu")
    assert refusal([SMALL], torch.float64, "cpu") is None
    assert "NVIDIA" in refusal([SMALL], torch.float16, "meta")
