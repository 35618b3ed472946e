"""Chooses a family and a configuration: by measurement if there is one, or by each family's guess."""

import copy
import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zeroskip import _kernels, _runtime
from zeroskip._errors import ZeroskipError
from zeroskip._formats import StoredWeight
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.problem import Epilogue, Family, Problem
from zeroskip._runtime import cache as disk_cache
from zeroskip._runtime.cpu import cpu_model
from zeroskip._runtime.native import instruction_set
from zeroskip._runtime.timer import Timing, copies_to_overflow_cache, timed

_logger = logging.getLogger(__name__)

# Inside a model a small layer's data is in L2 anyway, and every copy makes tuning slower.
_MOST_COPIES = 4
# So much data overflows any cache by itself.
_HUGE_BYTES = 2**28
_MOST_UNMEASURED = 1024
# Long enough for a model's alike layers to share a disturbed timing.
_DISTURBED_SECONDS = 20.0


class Measurement(NamedTuple):
    config: str
    microseconds: float
    expires: float = math.inf
    """When a disturbed timing is due to be taken again. Until it has been, calls use its configuration."""


_measurements: dict[str, Measurement] = {}
_unmeasured: set[str] = set()
"""Keys that the disk lacks. Each of a model's alike layers asks for them at every new number of tokens."""


def family_named(kernel: str, problem: Problem, weight: StoredWeight) -> Family:
    """Raises unless that family can serve the problem."""
    if kernel not in FAMILIES:
        raise ZeroskipError(f"unknown kernel {kernel!r}. Use one of {', '.join(FAMILIES)}, or None to pick.")
    if reason := FAMILIES[kernel].refusal(problem, weight):
        raise ZeroskipError(f"kernel {kernel!r} cannot run this layer: {reason}. Pass kernel=None to pick.")
    return FAMILIES[kernel]


def choose(problem: Problem, weight: StoredWeight, kernel: str | None) -> tuple[Family, Hashable]:
    if kernel is not None:
        family = family_named(kernel, problem, weight)
    else:
        general = (family for family in FAMILIES.values() if not family.skips_input_zeros)
        able = [family for family in general if family.refusal(problem, weight) is None]
        known = [(found, family) for family in able if (found := _recall(_key(family, problem, weight)))]
        likely = (each for each in able if each.is_promising(problem, weight))
        family = min(known, key=lambda pair: pair[0].microseconds)[1] if known else next(likely)
    configs = family.configs(problem, weight)
    found = _recall(_key(family, problem, weight))
    return family, next((config for config in configs if found and repr(config) == found.config), configs[0])


def measure(
    family: Family, problem: Problem, weight: StoredWeight, x: Tensor, epilogue: Epilogue, y: Tensor
) -> Measurement:
    """Times each of the family's configurations on a step's tensors, and remembers the fastest."""
    key = _key(family, problem, weight)
    if not family.depends_on_input_zeros(problem):
        return _trusted(key) or _remember(
            key,
            _found_unrestricted(family, problem, weight) or _fastest(family, problem, weight, x, epilogue, y),
            weight,
        )
    # Each share of zeros has a time of its own, and later calls get the configuration of the last one met.
    own_key = f"{key} {round(20 * int(x.count_nonzero()) / x.numel())}"
    found = _trusted(own_key) or _remember(own_key, _fastest(family, problem, weight, x, epilogue, y), weight)
    return found if found == _recall(key) else _remember(key, found, weight)


def expire_disturbed() -> None:
    """Has each disturbed timing taken again when it is next asked for. A new plan starts with this."""
    for key, found in list(_measurements.items()):
        if found.expires < math.inf:
            _measurements[key] = found._replace(expires=-math.inf)


def _found_unrestricted(family: Family, problem: Problem, weight: StoredWeight) -> Measurement | None:
    """The fastest of all configurations is also the fastest of those that save memory, if it is one."""
    if not weight.saves_memory or family.unpacks:
        return None
    free = copy.copy(weight)
    free.saves_memory = False
    found = _trusted(_key(family, problem, free))
    return found if found and found.config in map(repr, family.configs(problem, weight)) else None


def _fastest(
    family: Family, problem: Problem, weight: StoredWeight, x: Tensor, epilogue: Epilogue, y: Tensor
) -> Measurement:
    nbytes = weight.nbytes + x.nbytes + y.nbytes
    copies = copies_to_overflow_cache(nbytes, problem.device, 1 if nbytes > _HUGE_BYTES else _MOST_COPIES)
    weight = copy.copy(weight)  # What the losing configurations derive goes with it.
    weights = [weight, *(weight.to(copy=True) for _ in range(copies - 1))]
    data = [(x, epilogue, y), *((_twin(x), epilogue, _twin(y)) for _ in range(copies - 1))]
    configs = family.configs(problem, weight)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # Compiles side by side.
        list(pool.map(partial(family.prepare, problem, weight), configs))

    def timing(config: Hashable) -> Timing:
        steps = [family.prepare(problem, each, config) for each in weights]
        calls = [partial(step, *arguments) for step, arguments in zip(steps, data, strict=True)]
        return timed(calls, problem.device, repeats=3)

    timings = {repr(config): timing(config) for config in configs}
    best = min(timings, key=timings.__getitem__)
    if not any(each.is_disturbed for each in timings.values()):  # A disturbed loser might have won.
        return Measurement(best, timings[best].microseconds)
    _logger.info(
        "The machine is busy: the timing of %r on %s is not cached.", family.name, list(weight.shape)
    )
    return Measurement(best, timings[best].microseconds, time.monotonic() + _DISTURBED_SECONDS)


def _remember(key: str, found: Measurement, weight: StoredWeight) -> Measurement:
    _measurements[key] = found
    _unmeasured.discard(key)
    if found.expires == math.inf:
        disk_cache.write("tuning", key, json.dumps([found.config, found.microseconds]).encode())
    weight.plans.clear()
    return found


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, whatever they are."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.data_ptr() % 16 // tensor.element_size()
    memory = tensor.new_empty(offset + span)[offset:]
    return memory.copy_(tensor.as_strided((span,), (1,))).as_strided(tensor.shape, tensor.stride())


def _trusted(key: str) -> Measurement | None:
    found = _recall(key)
    return found if found and time.monotonic() < found.expires else None


def _recall(key: str) -> Measurement | None:
    if key not in _measurements and key not in _unmeasured:
        if stored := disk_cache.read("tuning", key):
            _measurements[key] = Measurement(*json.loads(stored))
        else:
            if len(_unmeasured) >= _MOST_UNMEASURED:
                _unmeasured.clear()
            _unmeasured.add(key)
    return _measurements.get(key)


def _key(family: Family, problem: Problem, weight: StoredWeight) -> str:
    machine = problem.gpu or (cpu_model(), instruction_set().name, torch.get_num_threads())
    # Weights within a few percent of one size share their measurements.
    size = f"{weight.parts['values'].numel() / weight.shape.numel():.2f}"
    layer = (
        weight.format,
        weight.pattern.rows,
        weight.pattern.span,
        tuple(weight.shape),
        size,
        weight.saves_memory,
    )
    return repr((_kernel_version(), torch.__version__, machine, family.name, layer, problem))


@cache
def _kernel_version() -> str:
    """Changes whenever a kernel, a header or a launcher does."""
    digest = hashlib.sha256()
    for package in (_kernels, _runtime):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
