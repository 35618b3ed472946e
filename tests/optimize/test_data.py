import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pruning_models import mlp
from torch.utils.data import DataLoader, TensorDataset

from zeroskip._optimize import data
from zeroskip._optimize.samples import fingerprints, without_padding
from zeroskip._optimize.training import Training


def numbered(numbers):
    numbers = torch.tensor(numbers)
    return numbers[:, None].float().expand(-1, 4), numbers % 3


def numbers_in(batches):
    return [int(row[0]) for batch in batches for row in (batch if torch.is_tensor(batch) else batch[0])]


def split(batches):
    return data.split(mlp(4, 3), batches, None, math.inf, judges=True)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=20), min_size=1, max_size=9))
def test_each_sample_is_on_one_side_once_and_keeps_its_label(numbers):
    parts = split([numbered(each) for each in numbers])
    assert sorted(numbers_in(parts.fit + parts.judging)) == sorted({*itertools.chain(*numbers)})
    assert all(labels.equal(x[:, 0].long() % 3) for x, labels in parts.judging)
    assert parts.judging


@pytest.mark.parametrize("size", [1, 32, 300, 900])
def test_sorted_data_reaches_both_sides_from_all_over(size):
    parts = split([numbered(range(start, min(900, start + size))) for start in range(0, 900, size)])
    for side in (parts.fit, parts.judging):
        assert {number // 180 for number in numbers_in(side)} == set(range(5))
    assert 250 <= len(numbers_in(parts.fit)) <= 350


def test_the_part_that_fits_stops_growing():
    parts = split([numbered(range(start, start + 500)) for start in range(0, 20_000, 500)])
    assert len(numbers_in(parts.fit)) == 2000


def test_too_much_data_is_thinned_evenly_and_an_endless_stream_is_cut(monkeypatch):
    monkeypatch.setattr(data, "MOST_BYTES", 2400)
    kept, notes = data.read(DataLoader(TensorDataset(*numbered(range(1000))), 10), "data", False)
    assert numbers_in(kept)[::10] == list(range(0, 1000, 100))
    assert "one batch in 10" in notes[0]
    kept, notes = data.read((numbered([n] * 10) for n in itertools.count()), "data", False)
    assert len(kept) in (10, 11)
    assert "Only the first" in notes[0]


def test_a_loader_may_reuse_its_buffer():
    buffer = torch.zeros(2, 4)
    kept, _ = data.read((buffer.fill_(n) for n in range(3)), "data", False)
    assert numbers_in(kept) == [0, 0, 1, 1, 2, 2]


def test_training_never_sees_a_sample_that_judges():
    parts = split([numbered(range(60))])
    training = Training([numbered(range(start, 100, 4)) for start in range(4)], False, 1.0, 1, parts.judged)
    assert sorted(numbers_in(training)) == sorted({*range(100)} - {*numbers_in(parts.judging)})


def test_a_sentence_is_known_again_under_other_padding_and_labels():
    ids = torch.tensor([[5, 6, 0, 0, 0], [7, 8, 9, 0, 0]])
    padded = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([0, 1])}
    trimmed = without_padding(padded)
    assert trimmed["input_ids"].shape == (2, 3)
    alone = {"input_ids": ids[:1, :2].int()}
    assert fingerprints(trimmed | {"labels": torch.tensor([1, 0])}, False) == fingerprints(padded, False)
    assert fingerprints(alone, False) == fingerprints(padded, False)[:1]


@pytest.mark.parametrize(
    ("seconds", "epochs", "most"), [(math.inf, 3, None), (100, 3, 10), (15, 2, 7), (4, 1, 4)]
)
def test_training_is_shortened_to_its_time(seconds, epochs, most):
    short = Training([numbered([n, -n - 1]) for n in range(10)], False, 1.0, 3).within(seconds)
    assert (short.epochs, short.most, len(list(short))) == (epochs, most, most or 10)
