"""The arguments of `prune`, checked before any work is done."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast, get_args

import torch

from zeroskip._errors import ZeroskipError
from zeroskip._patterns import parse_pattern
from zeroskip._pruning._masks import check_sparsity, parse_target
from zeroskip._pruning._sequential import Method
from zeroskip._pruning._targets import Sparsity


@dataclass(frozen=True)
class Request:
    pattern: str
    sparsity: Sparsity
    speedup: float | None
    budget: bool
    calibrated: bool

    @property
    def is_auto(self) -> bool:
        return isinstance(self.pattern, str) and self.pattern.strip().lower() == "auto"

    def __post_init__(self) -> None:
        if self.is_auto:
            self._check_auto()
        elif self.speedup is not None:
            raise ZeroskipError(
                f"`speedup` goes with the pattern 'auto', not {self.pattern!r}. Leave it out."
            )
        elif self.budget:
            self._check_budget()
        else:
            parse_pattern(self.pattern)
            if not isinstance(self.sparsity, Mapping):
                parse_target(self.pattern, self.sparsity)
        if (self.is_auto or self.budget) and not self.calibrated:
            what = "the pattern 'auto'" if self.is_auto else "a budget"
            raise ZeroskipError(f"{what} measures each layer's sensitivity on data. Pass `calibration`.")

    def method(self, name: str | None) -> Method:
        if name is None:
            return "second-order" if self.calibrated else "magnitude"
        method = str(name).replace("_", "-")
        if method not in get_args(Method):
            raise ZeroskipError(
                f"unknown method {name!r}. Use one of {', '.join(map(repr, get_args(Method)))}."
            )
        if method != "magnitude" and not self.calibrated:
            raise ZeroskipError(f"the method {name!r} needs data. Pass `calibration`, or use 'magnitude'.")
        return cast(Method, method)

    def _check_auto(self) -> None:
        if self.sparsity is not None:
            raise ZeroskipError("the pattern 'auto' chooses each layer's sparsity. Pass `speedup` instead.")
        if not isinstance(self.speedup, numbers.Real) or not 1 <= self.speedup < math.inf:
            raise ZeroskipError(
                f"the pattern 'auto' needs a `speedup` of 1 or more, such as 1.3, not {self.speedup!r}."
            )

    def _check_budget(self) -> None:
        fixed = parse_pattern(self.pattern).fixed_sparsity
        if self.sparsity is None or isinstance(self.sparsity, Mapping):
            raise ZeroskipError(
                "a budget is one sparsity for the whole model, such as 0.75. Pass it as `sparsity`."
            )
        if check_sparsity(self.sparsity) > (1 if fixed is None else fixed):
            raise ZeroskipError(
                f"the pattern {self.pattern!r} cannot meet a budget above {fixed:.4g}. Ask for less."
            )


def parse_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ZeroskipError(f"the device {device!r} cannot be used: {cause}. Leave `device` out.") from None
