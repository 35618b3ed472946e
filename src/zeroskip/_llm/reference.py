"""What the model's own Python gives for a short text, which each step of the decode loop has to match."""

from typing import Any

import torch
from torch import Tensor

from zeroskip._formats import PackedWeight
from zeroskip._graph.observation import detach_forms
from zeroskip._llm.attention import probe_tokens, uncaptured_copy
from zeroskip._llm.errors import Unsupported
from zeroskip._model.agreement import relative_error

# Unrelated logits are off by 1.4. Through 32 random blocks, rounding alone moves them by about 0.1 in
# bfloat16, and by about 0.3 where inputs have eight bits.
_TOLERANCES = {torch.float16: 0.1, torch.bfloat16: 0.4}
_TOLERANCE, _ROUNDED_TOLERANCE = 0.01, 1.0


class Reference:
    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        detach_forms(twin := uncaptured_copy(model), unpacks=True)
        ids = probe_tokens(model, device)
        self.text: list[int] = ids[0].tolist()
        self._logits = twin(input_ids=ids, use_cache=False, return_dict=True).logits[:, -1]
        rounds = any(isinstance(x, PackedWeight) and x.stored.rounds_input for x in model.parameters())
        self._tolerance = _ROUNDED_TOLERANCE if rounds else _TOLERANCES.get(dtype, _TOLERANCE)

    def check(self, logits: Tensor) -> None:
        """Each row is for the text's last token."""
        if (error := relative_error(logits, self._logits.expand_as(logits))) > self._tolerance:
            raise Unsupported(f"its logits in the decode loop differed from its own by {error:.0%}")
