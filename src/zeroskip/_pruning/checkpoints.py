"""A block's inputs, kept so that a run can drop the block's activations and compute them again."""

import torch
from torch import Tensor

from zeroskip._model.batches import Arguments, map_tensors, tensors_in
from zeroskip._pruning.stage import Operation
from zeroskip._pruning.stepping import Run

_CONSTANTS = (type(None), int, float, str, slice, torch.dtype, torch.device)


def is_repeatable(entry: Operation) -> bool:
    """Whether a block gets nothing that it could keep state in, such as a cache."""

    def is_plain(value: object) -> bool:
        if isinstance(value, Tensor):
            return value.layout == torch.strided and not (value.is_nested or value.is_inference())
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)

    return is_plain((entry.args, *entry.kwargs.values()))


class Checkpoint:
    """It holds copies, in `place`, since a block may write to its inputs."""

    def __init__(self, run: Run, entry: Operation, place: torch.device):
        self.entry, self.place, self._activations = entry, place, run.activations
        self._saved = {
            id(x): (x, x.device, x.to(place, copy=True))
            for x in tensors_in((entry.args, entry.kwargs))
            if id(x) not in run.stage.tensors
        }

    def put_away(self) -> None:
        """The model's code still refers to the inputs, so only their memory can go."""
        for tensor, _, saved in self._saved.values():
            if tensor in self._activations:
                tensor.data = saved

    def restore(self) -> None:
        for tensor, *_ in self._saved.values():
            tensor.data = self._copy(tensor)

    def arguments(self) -> Arguments:
        return map_tensors((self.entry.args, self.entry.kwargs), self._copy)

    def _copy(self, tensor: Tensor) -> Tensor:
        _, device, saved = self._saved.get(id(tensor), (tensor, tensor.device, tensor))
        return saved.detach().to(device, copy=True)
