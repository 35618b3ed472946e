"""The arguments of `prune`, checked before any work is done."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zeroskip._errors import ZeroskipError
from zeroskip._formats.patterns import parse_pattern
from zeroskip._pruning.masks import SEARCH_SECONDS, Target, check_sparsity, check_time_limit, parse_target
from zeroskip._pruning.targets import Sparsity

_METHODS = ("second-order", "activation", "magnitude")


@dataclass(frozen=True)
class Request:
    pattern: str
    sparsity: Sparsity
    calibrated: bool
    named_method: str | None = None
    budget: bool = False
    speedup: float | None = None
    candidates: Sequence[str] | None = None
    permute: bool = False
    augment: bool = True
    time_limit: float = SEARCH_SECONDS
    refine: bool = True
    plan: Mapping[str, Target] | None = None
    """What "auto" would choose, by layer name, where that is known already."""

    @property
    def is_auto(self) -> bool:
        return isinstance(self.pattern, str) and self.pattern.strip().lower() == "auto"

    @property
    def method(self) -> str:
        if self.named_method is None:
            return "second-order" if self.calibrated else "magnitude"
        return str(self.named_method).replace("_", "-")

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise ZeroskipError(f"unknown method {self.method!r}. Use {', '.join(map(repr, _METHODS))}.")
        if self.method != "magnitude" and not self.calibrated:
            raise ZeroskipError(f"the method {self.method!r} needs data. Pass `calibration`.")
        check_time_limit(self.time_limit)
        if self.plan is not None:
            return
        if self.is_auto:
            self._check_auto()
        elif self.speedup is not None or self.candidates is not None:
            name = "candidates" if self.speedup is None else "speedup"
            raise ZeroskipError(f"`{name}` goes with the pattern 'auto', not {self.pattern!r}. Leave it out.")
        elif self.budget:
            self._check_budget()
        else:
            parse_pattern(self.pattern)
            if not isinstance(self.sparsity, Mapping):
                parse_target(self.pattern, self.sparsity)
        if (self.is_auto or self.budget) and not self.calibrated:
            what = "the pattern 'auto'" if self.is_auto else "a budget"
            raise ZeroskipError(f"{what} measures each layer's sensitivity on data. Pass `calibration`.")

    def _check_auto(self) -> None:
        if self.sparsity is not None:
            raise ZeroskipError("the pattern 'auto' chooses each layer's sparsity. Pass `speedup` instead.")
        if not isinstance(self.speedup, numbers.Real) or not 1 <= self.speedup < math.inf:
            raise ZeroskipError(
                f"the pattern 'auto' needs a `speedup` of 1 or more, such as 1.3, not {self.speedup!r}."
            )
        names = self.candidates
        if names is not None and not (isinstance(names, list | tuple) and names):
            raise ZeroskipError(f"`candidates` is {names!r}. Pass a list, such as ['2:4', 'shuffled:64'].")
        if any(parse_pattern(name).kind == "dense" for name in names or ()):
            raise ZeroskipError("'dense' is always among the `candidates`. Name only sparse patterns.")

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
