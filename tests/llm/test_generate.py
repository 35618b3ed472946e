"""`generate()` gives transformers' own result, by the decode loop wherever that can."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import MethodType
from unittest.mock import patch

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import (
    ARCHITECTURES,
    GROUPED,
    accelerated,
    assert_same_text,
    decoder,
    in_our_loop,
    prompts,
)
from model_cases import dictate_times

import zeroskip as zs
from zeroskip._llm.decoder import schedule
from zeroskip._llm.job import Job
from zeroskip._llm.sampling import Sampler
from zeroskip._ops.cached_attention import MOST_SEGMENTS, Heads, KeyValueCache


def new_pair(kind="llama", **settings):
    zs.prune(model := decoder(kind, **settings), "2:4")
    return accelerated(model), model


pair = cache(new_pair)


class Collector:
    def __init__(self):
        self.pieces = []

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.pieces.append("end")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_greedy_tokens_are_the_pruned_models(kind):
    assert_same_text(*pair(kind), **prompts(150, 1, 9), max_new_tokens=12)


@pytest.mark.parametrize(("kind", "precision"), [("llama", "int8"), ("gpt2", "int8-weights")])
def test_quantized_models(kind, precision):
    zs.prune(model := decoder(kind), "2:4")
    zs.quantize(model, precision)
    assert_same_text(accelerated(model), model, **prompts(12, 3), max_new_tokens=6)


@pytest.mark.parametrize(("kind", "rotates"), [("llama", True), ("phi", True), ("gpt2", False)])
def test_attention_takes_in_the_rotation(kind, rotates):
    with patch.object(
        KeyValueCache, "attend_step", autospec=True, side_effect=KeyValueCache.attend_step
    ) as step:
        pair(kind)[0].generate(**prompts(3, 3, 3), max_new_tokens=1)
    assert len(step.call_args.args) == (8 if rotates else 6)


def test_a_stacked_layer_keeps_no_arrangement_of_its_own(monkeypatch):
    dictate_times(monkeypatch, lambda operation, *_: 10.0 if operation.kernel == "dense" else 1.0)
    zs.prune(model := decoder("llama", num_hidden_layers=1), "2:4")
    zs.quantize(model, "int8")
    fast = zs.accelerate(model, torch.ones(1, 4, dtype=torch.long), cuda_graph=True, compile=False)
    assert_same_text(fast, model, **prompts(5), max_new_tokens=4)
    up = fast.model.layers[0].mlp.up_proj.weight.stored
    assert up.resident_bytes() == up.nbytes


def test_later_steps_are_replayed_and_a_later_call_sees_an_edited_head():
    fast, model = new_pair(tie_word_embeddings=True)
    assert_same_text(fast, model, **prompts(5), max_new_tokens=4)
    for each in (fast, model):
        each.lm_head.weight.data[::2] *= -1
    with patch.object(
        KeyValueCache, "attend_step", autospec=True, side_effect=KeyValueCache.attend_step
    ) as step:
        assert_same_text(fast, model, **prompts(5), max_new_tokens=9)
    assert step.call_count == 2 * model.config.num_hidden_layers


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.01},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.5},
        {"repetition_penalty": 3.0, "cache_implementation": "static"},
        {"eos_token_id": list(range(10, 40))},
        {"eos_token_id": list(range(10, 40)), "pad_token_id": None, "do_sample": True},
        {"eos_token_id": list(range(10, 90)), "min_new_tokens": 4},
        {"generation_config": transformers.GenerationConfig(eos_token_id=list(range(50)), min_length=9)},
    ],
    ids=" ".join,
)
def test_decoding_options(options):
    assert_same_text(*pair(), **prompts(6, 2), max_new_tokens=10, **options)


@given(st.integers(0, 99), st.sampled_from([1, 63, 64, 1000]), st.sampled_from([None, 1, 40]), st.booleans())
@settings(max_examples=40)
def test_the_sampler_picks_what_pytorch_would(seed, vocabulary, top_k, draws):
    torch.manual_seed(seed)
    logits, ids = torch.randn(3, vocabulary).bfloat16(), torch.zeros(3, 1, dtype=torch.long)
    warpers = [transformers.TopKLogitsWarper(top_k)] if top_k and draws else []
    sampler = Sampler(Job(ids, None, warpers, [], transformers.GenerationConfig(do_sample=draws)))
    scores = transformers.LogitsProcessorList(warpers)(ids, logits.float())
    with torch.random.fork_rng([]):
        expected = scores.softmax(1).multinomial(1)[:, 0] if draws else scores.argmax(1)
    assert (
        sampler.choose(logits, tokens := ids[:, 0].clone()).tolist() == tokens.tolist() == expected.tolist()
    )


def test_nothing_is_drawn_from_logits_that_are_not_finite():
    fast = accelerated(decoder(num_hidden_layers=1))
    fast.lm_head.weight[7] = torch.nan
    with pytest.raises(zs.ZeroskipError, match="not finite"):
        fast.generate(**prompts(3), do_sample=True, max_new_tokens=2)


def test_a_streamer_sees_what_transformers_shows_it():
    call, streams = prompts(4, 6) | {"max_new_tokens": 20, "eos_token_id": list(range(20))}, []
    for model in pair():
        with in_our_loop():
            model.generate(**call, streamer=(streamer := Collector()))
        streams.append(streamer.pieces)
    assert streams[0] == streams[1]
    assert 3 < len(streams[0]) < 22


def test_a_pipeline_streams_from_another_thread():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(91))]
    tokenizer = transformers.BertTokenizer(
        {word: index for index, word in enumerate(words)}, model_input_names=["input_ids", "attention_mask"]
    )
    ours, theirs = (
        transformers.pipeline("text-generation", x, tokenizer=tokenizer, device="cpu") for x in pair()
    )
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    options = {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    with in_our_loop(), ThreadPoolExecutor(1) as pool:
        result = pool.submit(ours, "w1 w2", streamer=streamer, **options)
        streamed = "".join(streamer)
    assert result.result() == theirs("w1 w2", **options)
    assert streamed.split()[0] in result.result()[0]["generated_text"]


def test_the_cache_grows_with_the_reply():
    with patch("zeroskip._llm.loop._FIRST_STEPS", 3):
        assert_same_text(
            *pair("mistral"), **prompts(7, 2, 4), max_new_tokens=14, eos_token_id=1, repetition_penalty=1.3
        )


def test_a_new_prompt_length_records_nothing():
    fast, model = pair()
    fast.generate(**prompts(5), max_new_tokens=1)
    with patch("zeroskip._llm.passes.record", side_effect=AssertionError), torch.inference_mode():
        for length in (1, 2, 33, 200):
            assert_same_text(fast, model, **prompts(length), max_new_tokens=2)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"no_repeat_ngram_size": 1},
        {"logits_processor": transformers.LogitsProcessorList([lambda _, scores: -scores])},
        {"position_ids": 3 * torch.arange(4)[None]},
        {"attention_mask": torch.tensor([[1, 0, 1, 1]])},
        {"return_dict_in_generate": True},
    ],
    ids=" ".join,
)
def test_anything_else_goes_to_transformers(options):
    call = prompts(4) | options
    ours, theirs = (each.generate(**call, max_new_tokens=5) for each in pair())
    assert getattr(ours, "sequences", ours).tolist() == getattr(theirs, "sequences", theirs).tolist()
    assert type(ours) is type(theirs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_given_cache_is_filled():
    past = transformers.DynamicCache()
    pair()[0].generate(**prompts(4), past_key_values=past, max_new_tokens=3)
    assert past.get_seq_length() == 6


LLAMA_4 = GROUPED | {"head_dim": 16, "intermediate_size_mlp": 64, "moe_layers": [], "floor_scale": 16}
LLAMA_4 |= {"layer_types": ["full_attention"] * 2, "no_rope_layers": [1, 0]}


def halved(module, q, *args, **kwargs):
    return transformers.AttentionInterface()["sdpa"](module, q / 2, *args, **kwargs)


transformers.AttentionInterface.register("halved", halved)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "tensor's values"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], **GROUPED}, "type conv"),
        ("llama", {"sliding_window": 3}, "its mask has none"),
        ("llama4_text", LLAMA_4, "counts its tokens"),
        ("llama", {"attn_implementation": "halved"}, "'halved', is not a library"),
        ("bloom", {}, "attention be replaced"),
    ],
)
def test_a_model_that_the_loop_cannot_run_says_why(kind, settings, cause):
    (fast, model), call = new_pair(kind, **settings), prompts(5, 3) | {"max_new_tokens": 4}
    assert fast.generate(**call).tolist() == model.generate(**call).tolist()
    assert cause in zs.explain(fast).notes[-1]


def test_a_step_that_differs_from_the_model_is_not_used():
    (fast, model), call = new_pair(num_hidden_layers=1), prompts(5) | {"max_new_tokens": 4}
    with patch("zeroskip._llm.attention.Heads", lambda *sizes: Heads(*sizes)._replace(scale=9.0)):
        assert fast.generate(**call).tolist() == model.generate(**call).tolist()
    assert "differed from its own" in zs.explain(fast).notes[-1]


def scale_norm(model):
    model.model.norm.weight.data[::2] *= -1


def set_epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 10.0


def narrow_window(model):
    model.config.sliding_window = 2


def swap_blocks(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def load_others(model):
    model.load_state_dict({name: tensor.flip(0) for name, tensor in model.state_dict().items()})


def test_changes_to_the_model_take_effect():
    (fast, model), call = new_pair("mistral", num_hidden_layers=2), prompts(8) | {"max_new_tokens": 6}
    texts = [assert_same_text(fast, model, **call).tolist()]
    for change in (scale_norm, set_epsilon, narrow_window, swap_blocks, load_others):
        change(fast), change(model)
        texts.append(assert_same_text(fast, model, **call).tolist())
        assert texts[-1] != texts[-2], change


def test_the_users_own_code_runs_for_every_token(monkeypatch):
    (fast, _), calls, call = pair(), [], prompts(4) | {"max_new_tokens": 3}
    fast.generate(**call)
    with fast.lm_head.register_forward_hook(lambda *_: calls.append("hook")):
        fast.generate(**call)
    with monkeypatch.context() as changes:
        changes.setattr(type(fast.model.norm), "forward", lambda _, x: calls.append("norm") or x)
        fast.generate(**call)
    assert calls == ["hook"] * 3 + ["norm"] * 15
    with in_our_loop():
        fast.generate(**call)
    assert not any("generate()" in note for note in zs.explain(fast).notes)


@pytest.mark.parametrize(
    ("kind", "call", "cause"),
    [
        ("llama", prompts(257), "too long: it has 257 tokens.*allows 256"),
        ("gpt2", prompts(257) | {"num_beams": 2}, "too long"),
        ("gpt2", prompts(253, 1, 9), "would grow too long.*max_new_tokens=4"),
        ("llama", {"input_ids": torch.tensor([[5, 96]])}, "holds token 96"),
    ],
    ids=["rotary", "beams", "reply", "token"],
)
def test_bad_prompts(kind, call, cause):
    with pytest.raises(zs.ZeroskipError, match=cause):
        pair(kind)[0].generate(**call, max_new_tokens=5)
    assert_same_text(*pair(kind), **prompts(253, 1, 9), max_new_tokens=4)


def test_a_lack_of_memory_leaves_the_model_usable():
    with (
        pytest.raises(zs.ZeroskipError, match="out of memory") as raised,
    ):
        pair()[0].generate(**prompts(4), max_new_tokens=2**50)
    assert isinstance(raised.value, torch.OutOfMemoryError)
    assert_same_text(*pair(), **prompts(4), max_new_tokens=5)


def test_threads_and_a_streamer_that_generates():
    fast, model = pair()
    calls = [prompts(*lengths) | {"max_new_tokens": 12} for lengths in ((3,), (40, 2), (9,), (5, 5))]
    expected = [model.generate(**call).tolist() for call in calls]
    with in_our_loop(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: fast.generate(**call).tolist(), calls)) == expected
    streamer = Collector()
    streamer.put = lambda _: fast.generate(**prompts(2), max_new_tokens=1)
    assert fast.generate(**calls[0], streamer=streamer).tolist() == expected[0]


def test_copies_and_files_keep_the_loop(tmp_path):
    fast, model = pair()
    zs.save(fast, tmp_path / "model")
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), zs.load(tmp_path / "model")):
        assert other.generate.__wrapped__.__self__ is other
        assert_same_text(other, model, **prompts(4), max_new_tokens=3)
    assert zs.load(tmp_path / "model", dtype=torch.bfloat16).model.rotary_emb.inv_freq.dtype == torch.float32
    assert inspect.signature(fast.generate) == inspect.signature(model.generate)
    for plain in (zs.to_dense(fast), accelerated(fast, cuda_graph=False)):
        assert inspect.ismethod(plain.generate)


def test_under_an_adapter():
    import peft

    zs.prune(model := decoder(), "2:4")
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    fast, call = accelerated(model), prompts(6) | {"max_new_tokens": 8}
    adapted = assert_same_text(fast, model, **call)
    with fast.disable_adapter(), model.disable_adapter():
        assert not torch.equal(assert_same_text(fast, model, **call), adapted)


def test_a_learned_prompt_is_put_in():
    import peft

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, call = peft.get_peft_model(decoder(), tuning).eval(), prompts(6) | {"max_new_tokens": 8}
    assert accelerated(model).generate(**call).tolist() == model.generate(**call).tolist()


def test_the_hubs_kernels_give_way():
    def kernel(module, *args):
        args[0].data_ptr()  # No recording can follow that.
        return type(module).forward(module, *args)

    zs.prune(model := decoder(num_hidden_layers=1), "2:4")
    block = model.model.layers[0]
    for module in (block.input_layernorm, *getattr(block.self_attn, "_kernel_funcs", {}).values()):
        vars(module).update(_kernel_repo="hub", forward=MethodType(kernel, module))
    assert_same_text(accelerated(model), model, **prompts(5), max_new_tokens=3)


def test_training_mode_counts_only_where_it_draws():
    fast, model = new_pair("gpt2", num_hidden_layers=1, attn_pdrop=0.0)
    for each in (fast, model):
        each.resize_token_embeddings(90)
    assert_same_text(fast, model, input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    fast.train().generate(torch.tensor([[5]]), max_new_tokens=1)
    assert "dropout" in zs.explain(fast).notes[-1]


@given(st.lists(st.integers(0, 3) | st.integers(0, 5000), max_size=80))
@settings(max_examples=40)
def test_a_schedule_reads_every_token_once_and_in_order(lengths):
    read = [0] * len(lengths)
    for size, segments in schedule(lengths, (32, 128, 2048), 128):
        assert sum(each.count for each in segments) <= size
        assert 0 < len(segments) <= MOST_SEGMENTS
        for row, start, count in segments:
            assert start == read[row]
            read[row] += count
    assert read == lengths
