import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_cases import vector_mask

import zeroskip as zs
from zeroskip._formats import from_parts


def pruned(shape, pattern):
    weight = torch.randn(shape)
    return weight * zs.mask(weight, pattern)


@given(
    shape=st.one_of(
        st.tuples(st.integers(1, 70), st.integers(1, 150)),
        st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(1, 3), st.integers(1, 3)),
    ),
    pattern=st.sampled_from(["2:4", "8:2:4", "2:2:5", "16:2:8", "32:2:10", "256:2:100"]),
    density=st.sampled_from([0.0, 0.5, 1.0]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    detect=st.booleans(),
)
def test_packing_loses_nothing_and_passes_validation(shape, pattern, density, dtype, detect):
    weight = (pruned(shape, pattern) * (torch.rand(shape) < density)).to(dtype)
    packed = zs.pack(weight, None if detect else pattern)
    assert torch.equal(packed.to_dense(), weight)
    assert detect or packed.pattern == pattern
    assert torch.equal(
        from_parts(packed.stored.format, shape, packed.pattern, packed.stored.parts).to_dense(), weight
    )


def test_the_stored_form_never_changes():
    packed = zs.pack(torch.tensor([[1.0, 0, 0, 2, 0, 3, 4, 0, 0, 0, 5, 6, 7]]), "2:4")
    assert packed.stored.parts["values"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 0]]
    assert packed.stored.parts["codes"].tolist() == [[[0x9C, 0x4E, *[0x44] * 6], [0x44] * 8]]
    shared = zs.pack(torch.tensor([[0.0, 1, 0, 0, 0, 2, 0, 3], [0, 0, 4, 0, 0, 5, 0, 0]]), "2:2:6")
    assert shared.stored.parts["columns"].tolist() == [[1, 2, 5, -1, 7, -1, -1, -1]]


@pytest.mark.parametrize("pattern", ["2:4", "16:2:8", "64:2:10", "128:2:8", "256:2:16", "8:2:10"])
@pytest.mark.parametrize("shape", [(512, 256), (421, 200), (300, 48, 3, 3)])
def test_recognises_the_pattern(pattern, shape):
    assert zs.pack(pruned(shape, pattern)).pattern == pattern


def test_recognises_two_four_with_further_zeros():
    assert zs.pack(pruned((64, 256), "2:4") * (torch.rand(64, 256) < 0.6)).pattern == "2:4"


def test_short_vectors_give_way_to_plain_two_four():
    assert zs.pack(pruned((128, 256), "8:2:8")).pattern == "2:4"


@pytest.mark.parametrize(("length", "expected"), [(4, "2:4"), (32, "2:4"), (128, "vector:128")])
def test_a_vector_pattern_wins_where_it_is_faster(length, expected):
    mask = zs.mask(torch.randn(512 // length, 256), "2:4").repeat_interleave(length, 0)
    assert zs.pack(torch.randn(512, 256) * mask).pattern == expected


def test_a_very_sparse_weight_is_not_two_four_by_chance():
    assert zs.pack(torch.eye(64)[torch.randperm(64)]).pattern == "unstructured"
    assert zs.pack(torch.randn(256, 64) * vector_mask((256, 64), 64, 0.03)).pattern == "shuffled:64"


@pytest.mark.parametrize("shape", [(256, 1024), (1001, 1000), (64, 64, 3, 3), (128, 32, 3, 3)])
def test_memory(shape):
    weight = pruned(shape, "2:4").half()
    assert zs.pack(weight).nbytes <= 0.58 * weight.nbytes


def test_keeps_infinities_and_nans_and_survives_pickling():
    weight = pruned((16, 32), "16:2:8")
    weight[weight > 1], weight[weight < -1] = torch.inf, torch.nan
    for pattern in ("2:4", "16:2:8"):
        packed = pickle.loads(pickle.dumps(zs.pack(weight, pattern)))
        torch.testing.assert_close(packed.to_dense(), weight, rtol=0, atol=0, equal_nan=True)


def test_the_error_names_the_axis_and_the_first_bad_group():
    with pytest.raises(zs.ZeroskipError, match=r"axis 1, its input features.*weight\[0, 0:4\].*in 4 columns"):
        zs.pack(torch.ones(8, 8) * torch.tensor([1, 1, 0, 0] * 2)[:, None], "2:4")
    weight = pruned((16, 8, 3, 3), "2:4")
    weight[5, 4:7, 2, 1] = weight[9, :4, 0, 0] = 1
    with pytest.raises(zs.ZeroskipError, match=r"input channels.*weight\[5, 4:8, 2, 1\]"):
        zs.pack(weight, "2:4")
    with pytest.raises(zs.ZeroskipError, match=r"not 32:2:8.*weight\[0:32, \d+:\d+\].*may have 4"):
        zs.pack(pruned((64, 64), "16:2:8"), "32:2:8")


@pytest.mark.parametrize(
    ("part", "index", "value"),
    [
        ("codes", 0, 0x00),
        ("codes", -1, 0x14),
        ("values", -1, 1),
        ("columns", 3, 8),
        ("columns", 3, -2),
        ("columns", 1, -1),
        ("columns", 3, 0),
        ("columns", -1, 40),
    ],
)
def test_validation_catches_a_bad_index(part, index, value):
    packed = zs.pack(pruned((32, 40), "16:2:8"), "16:2:8")
    packed.stored.parts[part].view(-1)[index] = value
    with pytest.raises(zs.ZeroskipError, match=f"'{part}'"):
        from_parts(packed.stored.format, (32, 40), "16:2:8", packed.stored.parts)


@pytest.mark.parametrize(("packed_as", "claimed"), [("2:4", "16:2:8"), ("2:4", "dense"), ("16:2:8", "2:4")])
def test_validation_catches_the_wrong_pattern(packed_as, claimed):
    packed = zs.pack(pruned((32, 40), packed_as), packed_as)
    with pytest.raises(zs.ZeroskipError, match="cannot have the pattern"):
        from_parts(packed.stored.format, (32, 40), claimed, packed.stored.parts)


def test_only_codes_whose_places_ascend_are_valid():
    weight = torch.randn(2, 64)
    stored = zs.pack(weight * zs.mask(weight, "2:4"), "2:4").stored
    for byte in range(256):
        stored.parts["codes"][0, 1, 5] = byte
        if byte & 3 < byte >> 2 & 3 and byte >> 4 & 3 < byte >> 6:
            stored.validate()
        else:
            with pytest.raises(zs.ZeroskipError, match="does not ascend"):
                stored.validate()
