import json
from dataclasses import dataclass

import pytest
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune

from zeroskip import ZeroskipError
from zeroskip._formats.patterns import parse_pattern
from zeroskip._model.batches import batch_arguments, example_arguments, main_output, run_batch
from zeroskip._model.copies import copy_model
from zeroskip._model.layers import find_layers, tied_weights
from zeroskip._model.tensors import live_masks, resolve_masks
from zeroskip._progress import showing, track
from zeroskip._report import Report, table


def tied_model():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 8))
    model[2].weight = model[0].weight
    return model


def test_a_hooked_weight_is_never_stale():
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    layer.weight_orig.data.mul_(2)
    assert torch.equal(find_layers(layer)[0].weight, layer.weight_orig * layer.weight_mask)


def test_resolving_a_masked_head_spares_its_embedding_and_the_original():
    model = tied_model()
    prune.l1_unstructured(model[2], "weight", 0.5)
    assert tied_weights(model) == {"2": "0.weight"}
    copied = copy_model(model, share_tensors=True)
    resolve_masks(copied)
    assert copied[0].weight.count_nonzero() == 32
    assert copied[2].weight.count_nonzero() == 16
    assert (live_masks(copied[2]), live_masks(model[2])) == ([], ["weight"])


def test_resolving_a_copy_of_a_parametrized_model_spares_the_original():
    model = nn.Sequential(nn.Linear(8, 8))
    sparsifier = WeightNormSparsifier(0.5, (1, 1))
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    copied = copy_model(model, share_tensors=True)
    resolve_masks(copied)
    assert type(copied[0]) is nn.Linear
    assert torch.equal(copied[0].weight, model[0].weight)
    assert model[0].parametrizations.weight.original.count_nonzero() == 64


def test_a_tuple_is_arguments_in_an_example_and_input_with_label_in_a_batch():
    x, y = torch.ones(1, 4), torch.zeros(1)
    assert example_arguments((x, y)) == ((x, y), {})
    assert batch_arguments((x, y)) == ((x,), {})
    assert run_batch(nn.Linear(4, 2).double(), [x, y]).dtype == torch.float64
    with pytest.raises(ZeroskipError, match="forward="):
        batch_arguments(["some text"])


def test_the_main_output_is_not_the_loss():
    logits = torch.ones(2, 3)
    assert main_output((torch.tensor(1.0), logits)) is logits
    assert main_output({"hidden": torch.ones(2), "logits": logits}) is logits


def test_a_report_keeps_names_as_plain_text():
    @dataclass(repr=False)
    class Example(Report):
        name: str
        values: tuple

        def parts(self):
            return [table(["layer"], [[self.name]]), self.name]

    report = Example("blocks[red]<b>", (parse_pattern("2:4"), float("nan")))
    assert str(report).count("blocks[red]<b>") == 2
    assert "blocks[red]&lt;b&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict())) == {"name": "blocks[red]<b>", "values": ["2:4", None]}


def test_progress_is_drawn_only_where_asked_for():
    progress = Progress(console=Console(quiet=True))
    with showing(progress):
        assert [progress.tasks[0].completed for _ in track("abc", "letters")] == [0, 1, 2]
    assert [progress.tasks for _ in track("a", "letters")] == [[]]
