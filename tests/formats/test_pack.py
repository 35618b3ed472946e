import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_cases import vector_mask

import zeroskip as zs
from zeroskip._formats import from_parts

LENGTHS = (2, 4, 8, 16, 32, 64, 128)


def planted(shape, length, density=0.25, **options):
    return torch.randn(shape) * vector_mask(shape, length, density, **options)


@given(
    shape=st.one_of(
        st.tuples(st.integers(1, 70), st.integers(1, 70)),
        st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(1, 3), st.integers(1, 3)),
    ),
    length=st.sampled_from([1, 2, 16]),
    density=st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    pattern=st.sampled_from([None, "unstructured", "dense", "vector:4", "shuffled:16", "block:8"]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_packing_loses_nothing_and_passes_validation(shape, length, density, pattern, dtype):
    weight = planted(shape, length, density, uneven=True).to(dtype)
    packed = zs.pack(weight, pattern)
    assert torch.equal(packed.to_dense(), weight)
    assert (packed.shape, packed.dtype) == (weight.shape, dtype)
    assert pattern in (None, packed.pattern)
    rebuilt = from_parts(packed.stored.format, shape, packed.pattern, packed.stored.parts)
    assert torch.equal(rebuilt.to_dense(), weight)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", ["vector", "shuffled"])
@pytest.mark.parametrize("shape", [(512, 256), (421, 200), (300, 24, 3, 3)])
@pytest.mark.parametrize("density", [0.1, 0.5])
def test_finds_the_planted_structure(kind, length, shape, density):
    weight = planted(shape, length, density, shuffled=kind == "shuffled", uneven=True)
    assert zs.pack(weight).pattern == f"{kind}:{length}"


@pytest.mark.parametrize("lost", [0.001, 0.03])
def test_finds_groups_whose_kept_weights_are_partly_zero(lost):
    weight = planted((512, 512), 64) * (torch.rand(512, 512) > lost)
    weight[torch.randperm(512)[:20]] = 0
    packed = zs.pack(weight)
    assert packed.pattern == "shuffled:64"
    assert packed.stored.parts["values"].shape == (8 * 128, 64)


@pytest.mark.parametrize("density", [0.02, 0.1, 0.4, 0.9])
def test_sees_no_structure_in_a_random_mask(density):
    assert zs.pack(planted((256, 512), 1, density)).pattern == "unstructured"


def test_a_weight_without_zeros_stays_dense():
    assert zs.pack(torch.randn(64, 64)).pattern == "dense"


@pytest.mark.parametrize("length", [16, 32, 64, 128])
@pytest.mark.parametrize("density", [0.02, 0.25])
def test_memory_is_close_to_the_kept_values(length, density):
    weight = planted((1024, 768), length, density, uneven=True).half()
    assert zs.pack(weight).nbytes <= 1.2 * 2 * weight.count_nonzero() + 8 * len(weight)


@pytest.mark.parametrize("pattern", ["dense", "unstructured", "vector:4"])
def test_shares_no_memory_with_the_weight_or_its_dense_form(pattern):
    weight = planted((8, 8), 4)
    original, packed = weight.clone(), zs.pack(weight, pattern)
    weight.fill_(7)
    packed.to_dense().fill_(7)
    assert torch.equal(packed.to_dense(), original)


def test_keeps_infinities_and_nans():
    weight = planted((32, 32), 16)
    weight[0, :2] = torch.tensor([torch.inf, torch.nan])
    torch.testing.assert_close(zs.pack(weight).to_dense(), weight, rtol=0, atol=0, equal_nan=True)


def test_casts_copies_and_pickles():
    weight = planted((64, 32), 16)
    packed = zs.pack(weight)
    zs.linear(torch.randn(2, 32), packed)
    assert torch.equal(packed.to(torch.float16).to_dense(), weight.half())
    assert torch.equal(copy.deepcopy(packed).to_dense(), weight)
    assert torch.equal(pickle.loads(pickle.dumps(packed)).to_dense(), weight)
    with pytest.raises(zs.ZeroskipError, match="floating point"):
        packed.to(torch.int8)


@pytest.mark.parametrize(
    ("weight", "pattern", "message"),
    [
        (torch.ones(4, 4), "diagonal", "unknown pattern"),
        (torch.ones(4, 4), "vector:3", "V = 3"),
        (torch.ones(4), None, "shape"),
        (torch.ones(4, 4, dtype=torch.int32), None, "floating point"),
        (torch.ones(4, 4, device="meta"), None, "meta"),
        ([[1.0]], None, "tensor"),
    ],
)
def test_bad_input(weight, pattern, message):
    with pytest.raises(zs.ZeroskipError, match=message):
        zs.pack(weight, pattern)


@pytest.mark.parametrize(
    ("pattern", "part", "value"),
    [
        ("shuffled:16", "columns", 32),
        ("shuffled:16", "columns", -1),
        ("shuffled:16", "columns", 0),
        ("shuffled:16", "rows", 64),
        ("shuffled:16", "rows", -2),
        ("shuffled:16", "starts", 2**31 - 1),
        ("unstructured", "bitmask", 255),
    ],
)
def test_validation_catches_a_bad_index(pattern, part, value):
    packed = zs.pack(planted((64, 32), 16), pattern)
    packed.stored.parts[part].view(-1)[1] = value
    with pytest.raises(zs.ZeroskipError, match=f"'({part}|values)'"):
        from_parts(packed.stored.format, (64, 32), pattern, packed.stored.parts)
