"""The decode loop on a GPU, where each pass is a CUDA graph."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from language_models import ARCHITECTURES, accelerated, assert_same_text, decoder, in_our_loop, prompts

import zeroskip as zs
from zeroskip._runtime.graphs import as_graph

pytestmark = pytest.mark.gpu


def float32_pair(kind="llama"):
    zs.prune(model := decoder(kind).cuda(), "2:4")
    return accelerated(model), model


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_tokens_are_transformers_in_float32(kind):
    fast, model = float32_pair(kind)
    assert_same_text(fast, model, **prompts(150, 1, 9, device="cuda"), max_new_tokens=12)
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "eos_token_id": list(range(20))}
    assert_same_text(fast, model, **prompts(7, 30, 2, device="cuda"), max_new_tokens=20, **options)


@pytest.mark.parametrize(
    ("kind", "pattern", "precision", "dtype"),
    [
        ("llama", "2:4", None, torch.bfloat16),
        ("llama", "2:4", "fp8", torch.bfloat16),
        ("qwen2", "shuffled:64", None, torch.float16),
        ("qwen2", "2:4", "int8", torch.float16),
        ("qwen3", None, "int8-weights", torch.bfloat16),
        ("mistral", "unstructured", None, torch.float16),
        ("gpt2", "2:4", None, torch.float16),
    ],
)
def test_each_token_is_among_the_likeliest_in_half_precision(kind, pattern, precision, dtype):
    widths = {"hidden_size": 256} | ({} if kind == "gpt2" else {"intermediate_size": 512})
    model = decoder(kind, **widths, initializer_range=0.06).to("cuda", dtype)
    if pattern:
        zs.prune(model, pattern, None if pattern == "2:4" else 0.5)
    if precision:
        zs.quantize(model, precision)
    fast = zs.accelerate(model, prompts(16, device="cuda"), cuda_graph=True)
    for lengths in ((40,), (200, 3, 17), (5,) * 18):
        with in_our_loop():
            text = fast.generate(**prompts(*lengths, device="cuda"), max_new_tokens=16)
        for row, length in zip(text[:3], lengths, strict=False):
            with torch.no_grad():
                logits = model.float()(row[None, -length - 16 : -1]).logits[0, -16:]
            shortfall = logits.amax(-1) - logits.gather(1, row[-16:, None])[:, 0]
            assert shortfall.max() < (0.6 if precision == "fp8" else 0.2) * logits.std()


def test_threads_on_their_own_streams_and_two_models():
    pairs = [float32_pair(), float32_pair("gpt2")]
    calls = [prompts(*each, device="cuda") | {"max_new_tokens": 30} for each in ((3,), (40, 2), (9,), (5, 5))]
    expected = [pairs[place % 2][1].generate(**call).tolist() for place, call in enumerate(calls)]
    torch.cuda.synchronize()

    def run(place):
        with torch.cuda.stream(torch.cuda.Stream()):
            pairs[place % 2][0].generate(**calls[place], do_sample=True)
            return pairs[place % 2][0].generate(**calls[place]).tolist()

    with in_our_loop(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == expected


def test_a_lack_of_memory_leaves_the_model_usable():
    fast, model = float32_pair()
    fast.generate(**prompts(*[4] * 64, device="cuda"), max_new_tokens=1)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**23) / total)
    try:
        with pytest.raises(zs.ZeroskipError, match="out of memory"):
            fast.generate(**prompts(*[4] * 64, device="cuda"), max_new_tokens=100_000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_text(fast, model, **prompts(4, device="cuda"), max_new_tokens=5)


def test_it_follows_a_move_and_keeps_no_weight():
    zs.prune(model := decoder(), "2:4")
    fast = accelerated(model)
    assert_same_text(fast, model, **prompts(5), max_new_tokens=4)
    assert_same_text(fast.cuda(), model.cuda(), **prompts(5, device="cuda"), max_new_tokens=4)
    gc.collect()
    before = torch.cuda.memory_allocated()
    fast.cpu()
    assert before - torch.cuda.memory_allocated() >= zs.explain(fast).bytes / 2
    assert_same_text(fast, model.cpu(), **prompts(5), max_new_tokens=4)


def test_a_graph_outlives_the_streams_cublas_workspace():
    x, weight = (torch.randn(rows, 2**17, device="cuda", dtype=torch.float16) for rows in (16, 64))
    replay = as_graph(lambda: x @ weight.t(), x.device)  # So deep a product sums its parts in the workspace.
    expected = replay().clone()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.equal(replay(), expected)
