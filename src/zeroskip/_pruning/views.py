"""Further views of calibration images, for the late layers of a CNN, whose small maps give few samples.

They need no labels and need not look natural, since the dense model says what each layer should make of them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroskip._model.batches import map_tensors, tensors_in

# The view's width and height and its centre, where the image spans -1 to 1. A negative width mirrors.
_WINDOWS = ((-0.95, 0.95, 0.07, 0.07), (0.75, 0.75, -0.1, -0.1), (-1.2, 1.2, -0.1, 0.1))
_MOST_CHANNELS = 4
_LEAST_SIDE = 16


def further_views(batches: Sequence[Any], most: int | None = None) -> Iterator[Any]:
    """Every batch through one window after another. Nothing, unless each is one tensor of images."""
    if all(map(_is_images, batches)):
        for window in _WINDOWS[:most]:
            for batch in batches:
                yield map_tensors(batch, partial(_view, *window))


def _is_images(batch: Any) -> bool:
    tensors = list(tensors_in(batch))
    if len(tensors) != 1 or tensors[0].ndim != 4 or not tensors[0].is_floating_point():
        return False
    return tensors[0].shape[1] <= _MOST_CHANNELS and min(tensors[0].shape[2:]) >= _LEAST_SIDE


def _view(width: float, height: float, x: float, y: float, images: Tensor) -> Tensor:
    matrix = torch.tensor([[width, 0, x], [0, height, y]], dtype=torch.float32, device=images.device)
    grid = F.affine_grid(matrix.expand(len(images), 2, 3), list(images.shape), align_corners=False)
    view = F.grid_sample(images.float(), grid, "bicubic", "reflection", align_corners=False)
    # Bicubic overshoots, and a model may need its input within a range.
    return torch.empty_like(images).copy_(view.clamp_(images.min().float(), images.max().float()))
