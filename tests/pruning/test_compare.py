import pytest
import torch
import torch.nn.functional as F
from pruning_models import cnn, has_state, images, state
from torch import nn

import zeroskip as zs


def test_the_figures_are_those_of_the_definitions():
    first, second, x = nn.Linear(8, 5), nn.Linear(8, 5).double(), torch.randn(50, 8)
    result = zs.compare(first, second, [(part, None) for part in x.split(16)])
    wanted, got = first(x).double(), second(x.double())
    assert result.agreement == (wanted.argmax(1) == got.argmax(1)).sum().item() / 50
    assert result.kl_divergence == pytest.approx(
        F.kl_div(got.log_softmax(1), wanted.softmax(1), reduction="batchmean").item(), 1e-5
    )
    assert result.relative_error == pytest.approx(((got - wanted).norm() / wanted.norm()).item(), 1e-5)
    assert result.to_dict()["verdict"] == "poor"
    assert "Agreement is poor" in str(result)
    assert "zs.finetune" in str(result)


def test_a_model_in_training_mode_agrees_with_itself_and_is_not_changed():
    model = cnn().train()
    before = state(model)
    result = zs.compare(model, model, images(4))
    assert (result.agreement, result.kl_divergence, result.relative_error, result.advice) == (1, 0, 0, "")
    assert model.training
    assert has_state(model, before)


def test_nan_never_counts_as_agreement():
    result = zs.compare(nn.Identity(), nn.Threshold(2, torch.nan), torch.tensor([[1.0, 0.0]]))
    assert (result.agreement, result.verdict, result.to_dict()["relative_error"]) == (0, "poor", None)


def test_a_single_value_has_no_top_class():
    result = zs.compare(nn.Linear(4, 1), nn.Linear(4, 1), torch.randn(9, 4))
    assert (result.agreement, result.kl_divergence, result.verdict) == (None, None, "poor")


def test_an_images_classes_are_its_channels():
    assert zs.compare(nn.Identity(), nn.Identity(), torch.randn(2, 3, 4, 5)).predictions == 40


@pytest.mark.parametrize(
    ("other", "batches", "message"),
    [
        (nn.Identity(), [], "empty"),
        (nn.Linear(4, 2), [torch.ones(1, 4)], "shapes"),
        (None, [], "torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(other, batches, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.compare(nn.Identity(), other, batches)
