"""Tells code that bypasses a model's modules, fused or replayed, that the model is no longer as it was."""

from collections.abc import Iterable

from torch import nn
from torch.compiler import is_compiling


class Structure:
    """Which modules are whose children, and that none of `silent` has a hook."""

    def __init__(self, parents: Iterable[nn.Module], silent: Iterable[nn.Module]) -> None:
        self.hooks = [table for each in silent for table in (each._forward_hooks, each._forward_pre_hooks)]
        self.children = [each._modules for each in parents if each._modules]
        self.children_then = [table.copy() for table in self.children]

    def is_intact(self) -> bool:
        if not is_compiling():
            return not any(self.hooks) and self.children == self.children_then
        # The same, in terms that the compiler follows.
        return not any(len(table) for table in self.hooks) and all(
            len(now) == len(then) and all(now.get(name) is then[name] for name in then)
            for now, then in zip(self.children, self.children_then, strict=True)
        )


class Replacements:
    """Counts the times that any model let go of a tensor that a CUDA graph could be reading."""

    count = 0
