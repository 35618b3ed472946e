"""A packed weight's values as a dense copy. An edit of the copy is passed on or refused, and never lost."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from zeroskip._errors import ZeroskipError
from zeroskip._runtime.subclass import never_traced, tree_leaves, tree_map_only, version_of, without_overrides


def refuse_change() -> NoReturn:
    raise ZeroskipError(
        "a packed weight cannot be changed in place. Use load_state_dict, or change the model that "
        "zeroskip.to_dense gives back and accelerate it again."
    )


class Unpacked(Tensor):
    """Ordinary in every other way: it has memory, and its copies and pickles are plain tensors."""

    on_change: Callable[[], None] = staticmethod(refuse_change)
    source: Tensor | None = None

    @classmethod
    def of(
        cls, dense: Tensor, on_change: Callable[[], None] = refuse_change, source: Tensor | None = None
    ) -> "Unpacked":
        result: Any = dense.as_subclass(cls)
        result.on_change, result.source = on_change, source
        return result

    @property
    def packed(self) -> Tensor:
        """The packed weight, if this is still the whole of it, and else a plain tensor."""
        return self._plain() if self.source is None else self.source

    def _plain(self) -> Tensor:
        with without_overrides():
            return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    @classmethod
    @never_traced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        with without_overrides():
            before = [(version_of(each), each.data_ptr()) for each in own]
            result = func(*args, **kwargs or {})
            for each, state in zip(own, before, strict=True):
                if (version_of(each), each.data_ptr()) != state:
                    each.source = None
                    each.on_change() if each.data_ptr() == state[1] else refuse_change()
            memories = {each.untyped_storage().data_ptr(): each for each in own}
            if isinstance(result, np.ndarray) and result.base is not None:
                result.flags.writeable = False

            def keep_watching(tensor: Tensor) -> Tensor:
                is_plain = type(tensor) is Tensor and not tensor.is_sparse
                viewed = memories.get(tensor.untyped_storage().data_ptr()) if is_plain else None
                return tensor if viewed is None else cls.of(tensor, viewed.on_change)

            return tree_map_only(Tensor, keep_watching, result) if type(result) in _HOLDERS else result


_HOLDERS = (Tensor, tuple, list)
