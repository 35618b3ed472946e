"""Small decoders of transformers, with weights large enough that every token and position matters."""

from unittest.mock import patch

import pytest
import torch
import transformers

import zeroskip as zs

VOCABULARY = 96
SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 5}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen2": GROUPED | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 32},
    "mistral": GROUPED | WINDOW,
    "gpt2": {},
    "gemma2": GROUPED
    | WINDOW
    | {"head_dim": 16, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "phi": GROUPED,
}


def decoder(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SETTINGS | ARCHITECTURES.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.add_(0.2 * torch.randn_like(vector))
    return model


def accelerated(model, **options):
    """Without the trace of its `forward`, which the decode loop has no use for."""
    example = torch.ones(1, 4, dtype=torch.long, device=model.device)
    with patch("zeroskip._graph.acceleration.observe_graphs", lambda *_: []):
        return zs.accelerate(model, example, **{"cuda_graph": True, "goal": "memory"} | options)


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def in_our_loop():
    """Inside its block, a call that goes to transformers' own loop fails the test."""
    return patch("zeroskip._llm.generation._log.info", side_effect=lambda _, cause: pytest.fail(str(cause)))


def assert_same_text(fast, model, **call):
    torch.manual_seed(1)
    expected, after = model.generate(**call), torch.rand(1)
    torch.manual_seed(1)
    with in_our_loop():
        assert fast.generate(**call).tolist() == expected.tolist()
    assert torch.rand(1) == after
    return expected
