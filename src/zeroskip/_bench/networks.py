"""Whole networks with random weights. Speed does not depend on the values, but a check needs sane ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._batches import evaluating
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import call
from zeroskip._extras import require
from zeroskip._layers import find_layers

# Small enough to keep a deep residual network from amplifying rounding errors.
_BRANCH_SCALE = 0.3
_SAMPLES_FOR_STATISTICS = 8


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
        f"Four Llama-3-8B blocks, {tokens} tokens, no KV cache",
        partial(LlamaBlocks, tokens, hidden=4096, intermediate=14336, heads=32, count=4),
        partial(_normal, (tokens, 4096)),
        prune_ends=True,
    )


def _torchvision(name: str) -> nn.Module:
    return require("torchvision.models").get_model(name)


def _bert() -> nn.Module:
    transformers = require("transformers")
    return transformers.BertModel(transformers.BertConfig())


def _normal(shape: tuple[int, ...], batch: int) -> Tensor:
    return torch.randn(batch, *shape)


def _token_ids(tokens: int, batch: int) -> Tensor:
    return torch.randint(30_000, (batch, tokens))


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


@torch.no_grad()
def make_sane(model: nn.Module, example: Callable[[int], Any]) -> None:
    """Lets every layer of a random, perhaps pruned, model count, with activations of an ordinary size."""
    _open_branches(model)
    for layer in find_layers(model):
        weight = layer.weight
        weight.mul_((weight.numel() / weight.count_nonzero().clamp_min(1)).sqrt())
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if norms:
        with evaluating(model), cudnn_search(False):
            for norm in norms:
                norm.train().momentum = 1.0
            call(model, example(_SAMPLES_FOR_STATISTICS))


def _open_branches(model: nn.Module) -> None:
    """Some libraries start each residual branch with a scale of zero, which would hide its layers."""
    for name, parameter in model.named_parameters():
        is_scale = name.endswith(("weight", "gamma", "layer_scale")) and parameter.squeeze().ndim == 1
        if is_scale and parameter.abs().max() < 1e-3:
            parameter.fill_(_BRANCH_SCALE)
