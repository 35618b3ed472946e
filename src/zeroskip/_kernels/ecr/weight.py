"""The input-major copy of a dense weight that weight.cuh describes."""

import torch.nn.functional as F
from torch import Tensor

from zeroskip._formats import StoredWeight
from zeroskip._kernels.layout import ALIGNMENT, round_up


def input_major_elements(weight: StoredWeight, groups: int) -> int:
    filters, columns = weight.matrix_shape
    return groups * columns * round_up(filters // groups, ALIGNMENT)


def input_major(weight: StoredWeight, groups: int) -> Tensor:
    """[groups, channels of a group, taps, filters of a group padded with zeros]"""

    def build() -> Tensor:
        filters = weight.shape[0] // groups
        rows = weight.to_matrix().view(groups, filters, -1, weight.shape[1]).permute(0, 3, 2, 1)
        return F.pad(rows, (0, -filters % ALIGNMENT)).contiguous()

    return weight.derive(("input_major", groups), build)
