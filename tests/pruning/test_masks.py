import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import zeroskip as zs
from zeroskip._formats.patterns import as_matrix

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
shapes = st.one_of(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(1, 3), st.integers(1, 3)),
)
quick = settings(max_examples=30, deadline=None, derandomize=True)


def random_weight(shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def runs(kept, span):
    """[rows, runs, span] along the input channels of each tap."""
    channels_last = kept.movedim(1, -1)
    return F.pad(channels_last, (0, -kept.shape[1] % span)).reshape(len(kept), -1, span)


@pytest.mark.parametrize("device", DEVICES)
def test_unstructured_keeps_the_largest_and_counts_ties_exactly(device):
    weight = random_weight((30, 20), device)
    kept = zs.mask(weight, "unstructured", 0.9)
    assert kept.sum() == 60
    assert weight[kept].abs().min() > weight[~kept].abs().max()
    assert zs.mask(torch.ones(10, 10, device=device), "unstructured", 0.75).sum() == 25


@quick
@given(shapes, st.sampled_from([2, 4, 16]), st.sampled_from(["vector", "shuffled"]), st.floats(0, 0.99))
def test_vectors_are_whole_and_equally_long(shape, size, kind, sparsity):
    kept = as_matrix(zs.mask(random_weight(shape), f"{kind}:{size}", sparsity))
    assert (kept.sum(1) == max(1, round(kept.shape[1] * (1 - sparsity)))).all()
    leftovers = kept.unique(dim=0, return_counts=True)[1] % size
    assert leftovers.sum() == len(kept) % size
    assert leftovers.count_nonzero() <= 1
    if kind == "vector":
        assert all((group == group[0]).all() for group in kept.split(size))


@quick
@given(shapes)
def test_two_of_four_run_along_input_channels(shape):
    weight = random_weight(shape)
    kept = zs.mask(weight, "2:4")
    assert torch.equal(runs(kept, 4).sum(2), runs(torch.ones_like(kept), 4).sum(2).clamp(max=2))
    torch.testing.assert_close(
        runs(weight.abs() * kept, 4).sum(2), runs(weight.abs(), 4).topk(2).values.sum(2)
    )


@quick
@given(shapes, st.sampled_from([2, 16]), st.integers(4, 12))
def test_venom_rows_share_four_columns_and_keep_two(shape, size, span):
    kept = zs.mask(random_weight(shape), f"{size}:2:{span}")
    assert torch.equal(runs(kept, span).sum(2), runs(torch.ones_like(kept), span).sum(2).clamp(max=2))
    assert all(group.any(0).sum(1).max() <= 4 for group in runs(kept, span).split(size))


def test_blocks_meet_the_sparsity_in_a_narrow_layer():
    kept = zs.mask(random_weight((128, 32)), "block:16", 0.75)
    counts = kept.view(8, 16, 2, 16).sum((1, 3))
    assert sorted(counts.flatten().tolist()) == [0] * 12 + [256] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(("rows", "size"), [(512, 64), (200, 16), (600, 2), (129, 32), (100, 64)])
def test_a_planted_shuffle_is_recovered(device, noise, rows, size):
    torch.manual_seed(rows)
    groups = torch.rand(-(-rows // size), 256).argsort(1) < 64
    planted = groups.repeat_interleave(size, 0)[:rows][torch.randperm(rows)]
    weight = torch.randn(rows, 256).sign() * torch.where(
        planted, 0.3 + torch.rand(rows, 256), noise * torch.rand(rows, 256)
    )
    assert torch.equal(zs.mask(weight.to(device), f"shuffled:{size}", 0.75).cpu(), planted)


@pytest.mark.parametrize("device", DEVICES)
def test_shuffling_keeps_more_than_vectors_and_repeats(device):
    weight = random_weight((256, 192), device).half()
    kept = zs.mask(weight, "shuffled:32", 0.75)
    assert weight[kept].float().abs().sum() > weight[zs.mask(weight, "vector:32", 0.75)].float().abs().sum()
    assert torch.equal(kept, zs.mask(weight, "shuffled:32", 0.75))


def test_a_search_with_no_time_gives_plain_vectors():
    weight = random_weight((64, 32))
    assert torch.equal(zs.mask(weight, "shuffled:8", 0.5, time_limit=0), zs.mask(weight, "vector:8", 0.5))


def test_rows_are_shuffled_only_inside_a_conv_group():
    kept = as_matrix(zs.mask(random_weight((64, 16, 3, 3)), "shuffled:8", 0.5, groups=2))
    for half in kept.chunk(2):
        assert half.unique(dim=0, return_counts=True)[1].tolist() == [8] * 4


@pytest.mark.parametrize(
    ("weight", "pattern", "sparsity", "message"),
    [
        (torch.ones(4, 4), "shuffled:64", 75, "write 0.75"),
        (torch.ones(4, 4), "shuffled:64", None, "needs a sparsity"),
        (torch.ones(4, 4), "unstructured", float("nan"), "share of zeros"),
        (torch.ones(4, 4), "unstructured", "0.5", "must be a number"),
        (torch.ones(4, 4), "2:4", 0.75, "always has a sparsity of 0.5"),
        (torch.ones(4, 4), "dense", None, "prunes nothing"),
        (torch.ones(4, 4), "diagonal", 0.5, "unknown pattern"),
        (torch.ones(4), "2:4", None, "shape"),
        (torch.full((4, 4), torch.nan), "2:4", None, "NaN"),
    ],
)
def test_bad_input_names_its_cause(weight, pattern, sparsity, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.mask(weight, pattern, sparsity)
