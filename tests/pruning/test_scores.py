import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from zeroskip._model.scorer import Scorer, check_batches


def perturbed(model, level):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data += level * weight.data.abs().mean() * torch.randn_like(weight)
    return other


def test_top_1_is_that_of_the_definition():
    model, x = nn.Linear(8, 5), torch.randn(200, 8)
    other, y = perturbed(model, 0.3), model(x + 0.3 * torch.randn_like(x)).argmax(1)
    batches = list(zip(x.split(64), y.split(64), strict=True))
    check_batches(model, batches)
    score = Scorer(model, batches).score(other)
    reference, value = (100 * (each(x).argmax(1) == y).sum().item() / 200 for each in (model, other))
    assert (score.name, score.samples, score.note) == ("top-1", 200, "")
    assert (score.reference, score.value, score.drop) == pytest.approx((reference, value, reference - value))
    divergence = F.kl_div(other(x).log_softmax(1), model(x).softmax(1), reduction="batchmean")
    assert score.divergence == pytest.approx(divergence.item(), 1e-4)
