"""The whole networks that the suite times. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._extras import require


@dataclass(frozen=True)
class Network:
    """It must pickle, since a row may be sent to another process."""

    name: str
    build: Callable[[], nn.Module]
    example: Callable[[int], Any]
    """A random input with that many samples."""
    is_random: bool = True
    prune_ends: bool = False
    """Whether its first and last layers are inner layers of a larger model."""


def torchvision_network(name: str) -> Network:
    return Network(name, partial(_torchvision, name), partial(_normal, (3, 224, 224)))


def bert_base(tokens: int) -> Network:
    return Network(f"BERT-base, {tokens} tokens", _bert, partial(_token_ids, tokens))


def llama_blocks(tokens: int) -> Network:
    return Network(
        f"Four Llama-3-8B blocks, {tokens} {'token' if tokens == 1 else 'tokens'}, no KV cache",
        partial(LlamaBlocks, tokens, hidden=4096, intermediate=14336, heads=32, count=4),
        partial(_normal, (tokens, 4096)),
        prune_ends=True,
    )


def _torchvision(name: str) -> nn.Module:
    return require("torchvision.models").get_model(name)


def _normal(shape: tuple[int, ...], batch: int) -> Tensor:
    return torch.randn(batch, *shape)


def _token_ids(tokens: int, batch: int) -> Tensor:
    return torch.randint(30_000, (batch, tokens))


def _bert() -> nn.Module:
    transformers = require("transformers")
    return transformers.BertModel(transformers.BertConfig())


class LlamaBlocks(nn.Module):
    """transformers' decoder layers, without the embedding and the head."""

    def __init__(self, tokens: int, hidden: int, intermediate: int, heads: int, count: int) -> None:
        super().__init__()
        llama = require("transformers.models.llama.modeling_llama")
        config = llama.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            attn_implementation="sdpa",
        )
        self.layers = nn.ModuleList(llama.LlamaDecoderLayer(config, index) for index in range(count))
        cos, sin = llama.LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(tokens)[None])
        self.cos, self.sin = nn.Buffer(cos), nn.Buffer(sin)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            output = layer(hidden, position_embeddings=(self.cos, self.sin))
            hidden = output[0] if isinstance(output, tuple) else output
        return hidden
