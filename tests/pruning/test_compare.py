import copy
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from pruning_models import cnn, has_state, images, mlp, state
from scipy.stats import binomtest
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


class Gives(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, *args, **kwargs):
        return self.output


def judged(wanted, got, batch=200):
    return zs.compare(Gives(wanted), Gives(got), [torch.zeros(batch, 1) if isinstance(batch, int) else batch])


def scores(*shape):
    """As a trained classifier gives them."""
    return torch.randn(shape) + 8 * F.one_hot(torch.randint(shape[-1], shape[:-1]), shape[-1])


def noisy(values, level):
    return values + level * torch.randn_like(values)


@pytest.mark.parametrize(
    ("count", "wrong", "verdict"),
    [
        (16, 0, "fair"),
        (51, 0, "fair"),
        (52, 0, "good"),
        (100, 3, "fair"),
        (1000, 30, "good"),
        (100, 16, "poor"),
    ],
)
def test_good_needs_the_whole_interval(count, wrong, verdict):
    wanted = scores(count, 10)
    got = torch.cat([wanted[:wrong].roll(1, 1), wanted[wrong:]])
    result = judged({"logits": wanted}, {"logits": got}, count)
    assert (result.verdict, result.samples) == (verdict, count)
    assert result.interval == pytest.approx(binomtest(count - wrong, count).proportion_ci(0.9, "wilson"))
    assert ("too few" in str(result)) == (verdict == "fair")


def test_the_tokens_of_a_sample_are_not_independent():
    wanted = scores(100, 50, 4)
    together, apart = wanted.clone(), wanted.clone()
    together[:2], apart[:, 0] = together[:2].roll(1, -1), apart[:, 0].roll(1, -1)
    together, apart = judged(wanted, together, 100), judged(wanted, apart, 100)
    assert (together.agreement, apart.agreement, apart.samples, apart.predictions) == (0.98, 0.98, 100, 5000)
    assert together.interval == pytest.approx(binomtest(98, 100).proportion_ci(0.9, "wilson"))
    assert (together.verdict, apart.verdict) == ("fair", "good")
    assert judged(wanted[:4], wanted[:4], 4).verdict == "fair"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: (a, b),
        lambda a, b: {"logits": a, "more": [{"boxes": b}]},
        lambda a, b: SimpleNamespace(logits=a, boxes=b),
        lambda a, b: (a, b.numpy()),
        lambda a, b: (a, b.sum()),
        lambda a, b: {"logits": a, "_sizes": b[:, 1].tolist()},
        make_dataclass("Result", ["logits", "boxes"]),
    ],
)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf, 1e4])
def test_one_bad_value_in_any_output_is_poor(wrap, fault):
    logits, boxes = scores(200, 10), torch.rand(200, 4)
    assert judged(wrap(logits, boxes), wrap(logits, noisy(boxes, 1e-3))).verdict == "good"
    broken = boxes.clone()
    broken[7, 1] = fault
    result = judged(wrap(logits, boxes), wrap(logits, broken))
    assert [output.verdict for output in result.outputs] == ["good", "poor"]
    assert (result.verdict, result.agreement) == ("poor", 1)


@pytest.mark.parametrize("width", [2, 4, 64])
@pytest.mark.parametrize("scale", [0.1, 3, 100])
def test_a_regression_is_judged_by_its_values(width, scale):
    values = scale * torch.randn(200, width)
    changes = noisy(values, 0.03 * scale), 1.2 * values, values + scale
    assert [judged(values, got).verdict for got in changes] == ["good", "fair", "poor"]
    assert "teacher" not in judged(values, values + scale).advice


@pytest.mark.parametrize("offsets", [(9, 9, 9, 20), (9, 9, 30, 30), (-9, 0, 0, 20)])
def test_a_regression_in_a_classifiers_head_is_still_one(offsets):
    values = torch.randn(200, 4) + torch.tensor(offsets)
    reference = Gives(values)
    reference.num_classes = 4
    result = zs.compare(reference, Gives(values + 0.4), values)
    assert (result.verdict, result.outputs[0].kind) == ("poor", "values")


def test_a_large_part_does_not_hide_that_the_rest_is_lost():
    values = torch.randn(200, 3) + torch.tensor([1000, 0, 0])
    result = judged(values, values.mean(0).expand(200, 3))
    assert (result.verdict, result.agreement) == ("poor", None)
    assert result.outputs[0].spread_error == pytest.approx(1)
    values = torch.randn(200, 2) * torch.tensor([1e5, 1])
    assert judged(values, values * torch.tensor([1, 0])).verdict == "poor"


def test_near_ties_among_values_are_no_disagreement():
    values = torch.randn(200, 1) + 1e-3 * torch.randn(200, 6)
    assert judged(values, noisy(values, 0.01)).verdict == "good"
    embeddings = F.normalize(torch.randn(200, 64))
    result = judged(embeddings, noisy(embeddings, 0.01))
    assert (result.verdict, result.agreement) == ("good", None)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.softmax(1), lambda x: x.log_softmax(1)])
def test_a_classifier_is_judged_by_its_top_class(form):
    wanted = scores(200, 10)
    got = noisy(wanted, 0.5)
    result = judged(form(wanted), form(got))
    assert (result.verdict, result.outputs[0].kind) == ("good", "class scores")
    divergence = F.kl_div(got.log_softmax(1), wanted.softmax(1), reduction="batchmean")
    assert result.kl_divergence == pytest.approx(divergence.item(), 1e-3)


def test_labels_tell_what_an_output_is():
    x = torch.randn(200, 3)
    kinds = [judged(x, x, (x, labels)).outputs[0].kind for labels in (x.argmax(1), x)]
    assert kinds == ["class scores", "values"]


def test_integers_must_be_equal_and_a_background_does_not_hide_the_objects():
    masks = torch.rand(200, 8, 8) < 0.02
    assert judged(masks, masks).verdict == "good"
    result = judged(masks, torch.zeros_like(masks))
    assert result.agreement == pytest.approx(1 - masks.float().mean().item())
    assert (result.verdict, result.outputs[0].rare_agreement) == ("poor", 0)


@pytest.mark.parametrize("ruled_out", [-torch.inf, torch.finfo(torch.float32).min])
def test_classes_that_both_rule_out_change_nothing(ruled_out):
    wanted = scores(200, 10)
    got = noisy(wanted, 0.5)
    plain = judged(wanted, got)
    padded = judged(*({"logits": F.pad(x, (0, 1), value=ruled_out)} for x in (wanted, got)))
    assert padded.verdict == "good"
    assert (padded.kl_divergence, padded.relative_error) == pytest.approx(
        (plain.kl_divergence, plain.relative_error)
    )


def test_padding_the_cache_and_the_loss_are_left_out():
    real = torch.arange(6) < torch.randint(2, 7, (60, 1))
    wanted = {"logits": scores(60, 6, 5), "hidden": torch.randn(60, 6, 3), "start_logits": scores(60, 6)}
    got = {name: values.clone() for name, values in wanted.items()}
    for values in got.values():
        values[~real] = torch.nan
    for value, output in enumerate((wanted, got)):
        output |= {"loss": torch.tensor(float(value)), "past_key_values": [torch.randn(60, 2, 6, 2)]}
    result = judged(wanted, got, {"attention_mask": real.long()})
    assert (result.verdict, result.samples, result.predictions) == ("good", 60, real.sum())
    assert [output.name for output in result.outputs] == ["logits", "hidden", "start_logits"]


def test_detections_are_matched_whatever_their_order_and_number():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 40, 40], [50, 0, 60, 5]])
    image = {"boxes": boxes, "scores": torch.tensor([0.9, 0.09, 0.01]), "labels": torch.tensor([1, 2, 1])}

    def against(kept, **changes):
        return judged([image] * 200, [{key: x[kept] for key, x in (image | changes).items()}] * 200)

    assert (against([1, 0]).agreement, against([1, 0]).verdict) == (pytest.approx(0.99), "good")
    assert against([2, 0]).agreement == pytest.approx(0.91)
    assert against([]).agreement == 0
    for changes in ({"boxes": boxes + 3}, {"labels": image["labels"] + 1}, {"boxes": boxes * torch.nan}):
        assert against([0, 1, 2], **changes).verdict == "poor"


def test_a_model_may_draw_random_numbers_and_write_into_its_input():
    x = torch.randn(60, 4)
    result = zs.compare(nn.Identity(), nn.Identity(), x, forward=lambda _, x: x.add_(torch.randn_like(x)))
    assert result.relative_error == 0


def test_the_report_of_prune_follows_the_same_rules_and_advises_no_tighter_pattern():
    dense, x = mlp(12, 32, 32, 6), torch.randn(512, 12)
    model = copy.deepcopy(dense)
    report = zs.prune(model, "unstructured", 0.9, calibration=x).comparison
    again = zs.compare(dense, model, x[448:])
    assert (report.verdict, report.samples, report.advice) == ("poor", 64, again.advice)
    assert report.interval == pytest.approx(again.interval)
    assert "lower sparsity" in report.advice
    assert "2:4" not in report.advice


def test_samples_are_counted_where_the_tokens_come_first():
    model, x = nn.TransformerEncoderLayer(8, 2, 8), torch.randn(100, 2, 8)
    result = zs.compare(model, model, [x, x])
    assert (result.samples, result.predictions, result.verdict) == (4, 400, "fair")
    assert zs.prune(model, "2:4", calibration=[x] * 8).comparison.samples == 2

    def turning(model, batch):
        return model(batch.transpose(0, 1)).transpose(0, 1)

    assert zs.compare(model, model, [x], forward=turning).samples == 100
