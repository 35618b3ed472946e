"""What a call of `generate()` asks for, as transformers itself resolves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._llm.errors import Unsupported
from zeroskip._ops.cached_attention import MOST_SEQUENCES

_ARGUMENTS = {"inputs", "input_ids", "attention_mask", "generation_config", "streamer", "tokenizer"}
_MODES = {"greedy_search", "sample"}
_EXACT_CACHES = {None, "dynamic", "static", "hybrid", "sliding_window"}
# They keep no state, and none waits for the GPU.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
}


@dataclass
class Job:
    ids: Tensor
    mask: Tensor | None
    processors: Sequence[Any]
    criteria: Sequence[Any]
    config: Any

    def __post_init__(self) -> None:
        self.rows: list[list[int]] = self.ids.tolist()
        masks = [[1] * len(row) for row in self.rows] if self.mask is None else self.mask.tolist()
        self.lengths = [sum(map(bool, mask)) for mask in masks]
        """Without the padding."""
        self._is_padded_left = all(
            length and mask == [0] * (len(row) - length) + [1] * length
            for row, mask, length in zip(self.rows, masks, self.lengths, strict=True)
        )

    @property
    def end_tokens(self) -> list[int]:
        ends = [each for each in self.criteria if type(each) is transformers.EosTokenCriteria]
        return ends[0].eos_token_id.flatten().tolist() if ends else []

    @property
    def pad_token(self) -> int:
        """For the rows that have ended."""
        pad = self.config.pad_token_id
        return self.end_tokens[0] if pad is None else int(pad)

    @property
    def shortest(self) -> int:
        """The length below which no row may end."""
        lengths = [0]
        for each in self.processors:
            if type(each) is transformers.MinLengthLogitsProcessor:
                lengths.append(each.min_length)
            if type(each) is transformers.MinNewTokensLengthLogitsProcessor:
                lengths.append(each.prompt_length_to_skip + each.min_new_tokens)
        return max(lengths)

    @property
    def warpers(self) -> list[Any]:
        """The processors but those of `shortest`."""
        own = transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor
        return [each for each in self.processors if type(each) not in own]

    def check_prompts(self, vocabulary: int, longest: int | None) -> None:
        """On a GPU, a lookup outside a table would leave the process unable to use it."""
        if longest is not None and max(self.lengths, default=0) > longest:
            raise ZeroskipError(
                f"the prompt is too long: it has {max(self.lengths):,} tokens, and the model's "
                f"max_position_embeddings allows {longest:,}. Shorten the prompt."
            )
        extremes = (pick(row) for row in self.rows if row for pick in (min, max))
        if (token := next((each for each in extremes if not 0 <= each < vocabulary), None)) is not None:
            raise ZeroskipError(
                f"the prompt holds token {token}, and the model knows tokens 0 to {vocabulary - 1:,}. Use "
                "the model's own tokenizer, or resize_token_embeddings."
            )

    def check_supported(self) -> None:
        config, known = self.config, (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
        if (mode := config.get_generation_mode().value) not in _MODES:
            raise Unsupported(f"it asks for {mode}")
        if config.return_dict_in_generate or config.cache_implementation not in _EXACT_CACHES:
            raise Unsupported("it asks for more than the tokens, or for a cache of another kind")
        others = [each for each in self.warpers if type(each) not in _PROCESSORS]
        if others := others + [each for each in self.criteria if type(each) not in known]:
            raise Unsupported(f"it asks for {type(others[0]).__name__}")
        if self.ids.dtype not in (torch.int64, torch.int32) or min(self.end_tokens, default=0) < 0:
            raise Unsupported("its prompt or an end token is no token")
        if not (self._is_padded_left and 0 < len(self.rows) <= MOST_SEQUENCES):
            raise Unsupported(f"it is not a batch of up to {MOST_SEQUENCES} left-padded prompts")


def resolve(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
    """transformers prepares the call, and hands it to a decoding method of ours that only keeps it."""
    for name, value in kwargs.items():
        is_unset = value is None or value is False or (isinstance(value, list) and not value)
        is_setting = hasattr(model.generation_config, name) and name != "stop_strings"
        if not (is_unset or is_setting or name in _ARGUMENTS):
            raise Unsupported(f"it passes {name}")
    if len(args) > 2 or kwargs.get("cache_implementation") not in _EXACT_CACHES:
        raise Unsupported("it passes options by their place, or asks for a cache of another kind")
    try:
        return type(model).generate(model, *args, **{**kwargs, "custom_generate": _keep, "streamer": None})
    except Exception as error:  # If the fault is the caller's, transformers' loop is about to raise it.
        raise Unsupported(f"preparing it raised {error!r}") from error


def _keep(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Job:
    mask = model_kwargs.get("attention_mask")
    return Job(input_ids, mask, logits_processor, stopping_criteria, generation_config)
