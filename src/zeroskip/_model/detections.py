"""Matches the boxes that two detectors find, which differ in number and order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

Detections = Mapping[str, Tensor]

_LEAST_OVERLAP = 0.75


def are_detections(value: Any) -> bool:
    """torchvision's form: for each image a dict of `scores` and of `boxes` as corners."""
    images = value if isinstance(value, list | tuple) else ()
    return bool(images) and all(isinstance(x, Mapping) and {"boxes", "scores"} <= x.keys() for x in images)


def match(
    reference: Sequence[Detections], output: Sequence[Detections]
) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """A key, the rows of either model, and their images.

    Under "boxes" a row is the score of an object, and zero for the model that missed it. Other keys, such as
    masks, hold the objects that both found.
    """
    found = defaultdict(list)
    for image, (wanted, got) in enumerate(zip(reference, output, strict=True)):
        ours, theirs = _partners(wanted, got)
        # A broken box matches nothing, and must still show as NaN.
        first, second = ((x["scores"] + 0 * x["boxes"].sum(1)).cpu() for x in (wanted, got))
        partners, extra = torch.zeros_like(first), torch.ones(len(second), dtype=torch.bool)
        partners[ours], extra[theirs] = second[theirs].to(first), False
        scores = torch.cat([first, first.new_zeros(int(extra.sum()))]), torch.cat([partners, second[extra]])
        found["boxes"].append((*(each[:, None] for each in scores), torch.full((len(scores[0]),), image)))
        for key in sorted(wanted.keys() - {"boxes", "scores", "labels"}):
            rows = wanted[key][ours].reshape(-1, 1), got[key][theirs].reshape(-1, 1)
            found[key].append((*(each.float() for each in rows), torch.full((len(rows[0]),), image)))
    for key, parts in found.items():
        first, second, images = map(torch.cat, zip(*parts, strict=True))
        yield key, first, second, images


def _partners(wanted: Detections, got: Detections) -> tuple[Tensor, Tensor]:
    first, second = wanted["boxes"].cpu().float()[:, None], got["boxes"].cpu().float()[None]
    corners = first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])
    shared = (corners[1] - corners[0]).clamp(min=0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    overlap = torch.where((first == second).all(-1), 1, shared / (sum(areas) - shared)).nan_to_num(0, 0, 0)
    if "labels" in wanted:
        overlap *= wanted["labels"].cpu()[:, None] == got["labels"].cpu()
    overlap *= overlap >= _LEAST_OVERLAP
    ours, theirs = map(torch.from_numpy, linear_sum_assignment(overlap.numpy(), maximize=True))
    kept = overlap[ours, theirs] > 0
    return ours[kept], theirs[kept]
