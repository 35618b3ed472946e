"""Takes the place of a model's attention, through transformers' interfaces for attention and for masks."""

import inspect
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from transformers import AttentionInterface, AttentionMaskInterface

from zeroskip._graph.capture import CapturedForward
from zeroskip._llm.errors import Unsupported
from zeroskip._llm.sketching import Sketching
from zeroskip._model.agreement import relative_error
from zeroskip._model.copies import copy_model
from zeroskip._ops.cached_attention import Heads, KeyValueCache

_NAME = "zeroskip"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# The mask, and not the argument, is what gives PyTorch's attention its window.
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "sliding_window", "return_dict"}
_PROBED_TOKENS = 8

Attention = Callable[..., Tensor]
"""Gets the layer's number, q, k and v."""


class _Mask(NamedTuple):
    allows: Callable[..., Tensor]
    window: int | None


_attention = ContextVar[Callable[..., Tensor]]("attention")
AttentionInterface.register(_NAME, lambda *args, **kwargs: (_attention.get()(*args, **kwargs), None))
AttentionMaskInterface.register(
    _NAME, lambda *_, mask_function, local_size=None, **__: _Mask(mask_function, local_size)
)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether transformers has given it a kernel of its hub, which computes what its class does."""
    return "_kernel_repo" in vars(module)


def uncaptured_copy(model: Any) -> Any:
    """Each module runs its class's `forward`."""
    for module in (twin := copy_model(model, share_tensors=True)).modules():
        if isinstance(forward := vars(module).get("forward"), CapturedForward):
            forward.remove()
        for each in filter(has_hub_kernel, (module, *vars(module).get("_kernel_funcs", {}).values())):
            vars(each).pop("forward", None)
    return twin


def probe_tokens(model: Any, device: torch.device) -> Tensor:
    """One row of a few different tokens, from the middle of the vocabulary where few are special."""
    count = model.get_input_embeddings().weight.shape[0]
    return (count // 3 + 7 * torch.arange(_PROBED_TOKENS, device=device)[None]) % count


class Twin:
    """A copy of a model, around the same tensors, that runs any tokens as one row.

    That is right where a token learns of its place only through `position_ids`, and of others only through
    attention. `survey` checks both.
    """

    def __init__(self, model: Any) -> None:
        self.model = uncaptured_copy(model)
        self._caps_scores = model.config._attn_implementation != "sdpa"
        self.model.config._attn_implementation = _NAME

    def logits(
        self, ids: Tensor, positions: Tensor, attention: Attention, *, of_last: bool = False
    ) -> Tensor:
        layers = itertools.count()
        return self._run(
            ids, positions, of_last, lambda _, q, k, v, *__, **___: attention(next(layers), q, k, v)
        )

    def survey(self, device: torch.device) -> tuple[list[Heads], torch.dtype]:
        """The attention layers in the order of their calls, and their dtype."""
        config = self.model.config.get_text_config()
        if other := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise Unsupported(f"it has layers of type {min(other)}")
        if not self.model.is_backend_compatible():
            raise Unsupported("transformers does not let its attention be replaced")
        layers: list[Heads] = []
        dtypes: set[torch.dtype] = set()

        def alone(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            layers.append(self._heads(module, q, k, v, *args, **kwargs))
            dtypes.update((q.dtype, k.dtype, v.dtype))
            return (q + (k + v).repeat(1, q.shape[1] // k.shape[1], 1, 1)).transpose(1, 2).contiguous()

        ids, places = probe_tokens(self.model, device), torch.arange(_PROBED_TOKENS, device=device)[None]
        with Sketching():
            forwards = self._run(ids, places, False, alone)
            count = len(layers)
            backwards = self._run(ids.flip(1), places.flip(1), False, alone).flip(1)
        if count != config.num_hidden_layers or len(dtypes) != 1:
            raise Unsupported("its blocks do not each attend once, in one dtype")
        window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
        if window and any(layer.window != window for layer in layers):
            raise Unsupported("its cache has a sliding window, and its mask has none")
        (dtype,) = dtypes
        if relative_error(backwards, forwards) > max(1e-4, 4 * torch.finfo(dtype).eps):
            raise Unsupported("its tokens also meet outside attention, or dropout is on")
        return layers[:count], dtype

    def _run(self, ids: Tensor, positions: Tensor, of_last: bool, attention: Callable[..., Tensor]) -> Tensor:
        has_option = "logits_to_keep" in inspect.signature(type(self.model).forward).parameters
        options = {"logits_to_keep": 1} if of_last and has_option else {}
        # Without a mask, transformers would read the positions to find where sequences start.
        options |= {"position_ids": positions, "attention_mask": torch.ones_like(ids)}  # type: ignore[dict-item]
        token = _attention.set(attention)
        try:
            return self.model(input_ids=ids, use_cache=False, return_dict=True, **options).logits
        finally:
            _attention.reset(token)

    def _heads(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        softcap: float | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> Heads:
        for name, value in others.items():
            if name not in _IDLE_ARGUMENTS and (isinstance(value, Tensor) or value):
                raise Unsupported(f"its attention takes {name}")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if not (is_causal and isinstance(attention_mask, _Mask) and _is_causal(attention_mask)):
            raise Unsupported("its attention has a mask of its own")
        (_, queries, *sizes), keys = q.shape, k.shape[1]
        if k.shape != v.shape or k.shape != (1, keys, *sizes) or sizes[0] != _PROBED_TOKENS or queries % keys:
            raise Unsupported("its queries, keys and values differ in size")
        scale = sizes[1] ** -0.5 if scaling is None else float(scaling)
        cap = softcap if self._caps_scores else None
        return Heads(queries, keys, sizes[1], scale, attention_mask.window, cap)


def _is_causal(mask: _Mask) -> bool:
    window, first = mask.window or 2**20, torch.tensor(0)
    places = torch.tensor([0, 1, 2, window - 1, window, window + 1, 2 * window - 1, 2 * window + 1])
    distances = places[:, None] - places
    wanted = (distances >= 0) & (distances < (mask.window or torch.inf))
    return bool((mask.allows(first, first, places[:, None], places) == wanted).all())


def cached_attention(cache: KeyValueCache, positions: Tensor | None) -> Attention:
    """Of a step at `positions`, or of a prompt pass. A recording shows each call as one node."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *rotation: Tensor, at: Tensor | None) -> Tensor:
        if has_torch_function((q,)):
            return handle_torch_function(attend, (q,), layer, q, k, v, at=at)
        if at is None:
            return cache.attend_prompt(layer, q, k, v, *rotation)
        return cache.attend_step(layer, at, q, k, v, *rotation)

    vars(attend)["reads_any_strides"] = True
    return partial(attend, at=positions)
