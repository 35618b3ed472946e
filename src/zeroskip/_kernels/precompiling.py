"""Compiles a layer's kernels for every size at once, so that no later number of tokens waits for NVRTC."""

import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from zeroskip._kernels.epilogue import epilogue_variant
from zeroskip._kernels.epilogue.realign import REALIGN
from zeroskip._kernels.problem import Problem
from zeroskip._runtime import nvrtc

_compiled: set[Hashable] = set()
_compiling = threading.Lock()


def compile_for_every_size(
    problem: Problem, kind: Hashable, variants: Callable[[Problem], Iterable[nvrtc.Variant]]
) -> None:
    """`kind` stands for all that `variants` depends on, besides the dtype, the activation and the GPU."""
    key = (kind, problem.dtype, problem.activation, problem.target)
    with _compiling:
        if key not in _compiled:
            # A copy out takes the activation over where it also adds the residual.
            forms = (problem, replace(problem, activation=None))
            wanted = [variant for form in forms for variant in (*variants(form), epilogue_variant(form))]
            nvrtc.precompile([*wanted, REALIGN], problem.target.code_target)
            _compiled.add(key)
