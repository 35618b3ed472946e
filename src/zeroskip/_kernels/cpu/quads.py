"""What the kernels for 2:4 share: a weight's kept values with their places, and planes of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._formats.two_four import TwoFourWeight

_PAGE, _STAGGER = 4096, 832


def has_whole_quads(weight: StoredWeight) -> bool:
    return type(weight) is TwoFourWeight and weight.shape[1] % 4 == 0


def kept_in_quads(weight: StoredWeight, row_multiple: int, kept_multiple: int) -> tuple[Tensor, Tensor]:
    """The values, and each one's place in its quad. Both are [rows, kept], padded with zeros."""
    rows, kept = (values := weight.parts["values"]).shape
    codes = weight.parts["codes"].transpose(0, 1).flatten(1)[:rows]
    places = torch.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], 2).flatten(1)[:, :kept]
    padding = 0, -kept % kept_multiple, 0, -rows % row_multiple
    return F.pad(values, padding).contiguous(), F.pad(places, padding).contiguous()


def apart(planes: Tensor) -> Tensor:
    """Pads them so that their streams fall on different sets of the L1 cache."""
    size = planes[0].nbytes
    return F.pad(planes, (0, (_STAGGER - size) % _PAGE // planes.itemsize * (size > _PAGE))).contiguous()
