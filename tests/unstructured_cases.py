"""Uneven unstructured masks, and a check that reaches every compiled variant of their kernels."""

import random
from unittest.mock import patch

import torch
from layer_cases import check_family

from zeroskip._kernels import FAMILIES
from zeroskip._kernels.tetris.gathered import Gathered
from zeroskip._kernels.unstructured.work import Work

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def uneven_mask(shape, density):
    """Every seventh row is empty, and a few are six times the mean."""
    if density in (0, 1):
        return torch.full(shape, bool(density))
    shares = density * torch.rand(shape[0]) * 2
    shares[3::7], shares[1::29] = 0, 6 * density
    return torch.rand(shape) < shares.view(-1, *[1] * (len(shape) - 1))


def check_every_variant(kernel, case, density, dtype, device="cuda"):
    """Tuning sees only the likeliest configurations. This takes two at random of each variant.

    Each configuration of gathered.cu is a variant of its own, so that kernel has its own tests.
    """
    family, chooser = FAMILIES[kernel], random.Random(0)

    def configs(problem, weight):
        by_variant = {}
        for _, config in family.guesses(Work.of(problem, weight)):
            if not isinstance(config, Gathered):
                by_variant.setdefault(config.variant(problem), []).append(config)
        return [each for alike in by_variant.values() for each in chooser.sample(alike, min(2, len(alike)))]

    with patch.object(family, "configs", configs):
        # bfloat16 holds too few integers for an exact match.
        mask, integers = uneven_mask(case.weight, density), dtype != torch.bfloat16
        check_family(kernel, case, mask, "unstructured", dtype, device, integers=integers)
