"""The gap-coded weights of the kernels for one token and for a few, with no GPU."""

import pytest
import torch
import torch.nn.functional as F
from unstructured_cases import uneven_mask

from zeroskip._formats import store
from zeroskip._kernels.csr.gaps import pack_gaps
from zeroskip._kernels.csr.pieces import pack_pieces


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("depth", "density"), [(8, 0.05), (32, 0.3), (32, 1), (64, 0.005), (8, 0)])
def test_the_gaps_lead_to_every_nonzero(bits, depth, density):
    weight = torch.randn(12, 32 * depth) * uneven_mask((12, 32 * depth), density)
    values, gaps, origins, starts = pack_gaps(store(weight, "unstructured"), bits)
    gaps = (gaps if bits == 8 else torch.stack([gaps & 15, gaps >> 4], 1)).reshape(-1, 8).long()
    assert (gaps < depth).all()
    found = torch.zeros_like(weight)
    for row in range(12):
        for lane, origin in enumerate(origins[row].tolist()):
            own = slice(int(starts[row]) + lane, int(starts[row + 1]), 32)
            columns = origin % 32 * depth + origin // 32 + gaps[own].flatten().cumsum(0)
            found[row].index_add_(0, columns, values.view(-1, 8)[own].flatten())
    assert torch.equal(found, weight)


@pytest.mark.parametrize(("density", "bits", "share"), [(0.5, 4, 0.64), (0.1, 8, 0.165)])
def test_they_are_smaller_than_the_dense_weight(density, bits, share):
    weight = (torch.rand(64, 4096) < density).half()
    assert sum(each.nbytes for each in pack_gaps(store(weight, "unstructured"), bits)) < share * weight.nbytes


def parts_of(weight):
    """Each part's values and their offsets in the patch, as [loads, lanes, 6]."""
    pieces, units = pack_pieces(store(weight, "unstructured"))
    control = pieces.view(torch.int32)[:, 3:]
    steps = torch.cat([control >> 20 & 0xFFF, 128 * (control >> 4 * torch.arange(5) & 15)], 1)
    both = torch.stack([pieces[:, :6], steps.cumsum(1) % 2050])
    for first, sizes in units.tolist():
        for size in (sizes >> shift & 255 for shift in (0, 8, 16, 24)):
            loads, lanes = size // 32 + 1, size % 32 + 1
            yield both[:, first : (first := first + loads * lanes)].unflatten(1, (loads, lanes))


@pytest.mark.parametrize("density", [0, 0.002, 0.3, 1])
def test_the_pieces_fill_the_operands_of_every_product(density, monkeypatch):
    monkeypatch.setattr("zeroskip._kernels.csr.pieces._WEIGHTS_AT_ONCE", 2**13)
    weight = (torch.randn(40, 328) * uneven_mask((40, 328), density)).half()
    operands = []
    for number, (values, offsets) in enumerate(parts_of(weight)):
        if number % 4 == 0:
            patch = torch.zeros(1024, dtype=torch.int16)
        before, patch = patch, patch.index_put((offsets // 2,), values.short())
        operands.append(patch ^ before)
    # Tile, run of x, half of it, g, q, pair of that half, g or g + 8, element.
    found = torch.stack(operands).view(3, 16, 2, 8, 4, 2, 2, 2).permute(0, 6, 3, 1, 4, 2, 5, 7)
    assert torch.equal(found.reshape(48, 512).view(torch.float16), F.pad(weight, (0, 184, 0, 8)))


def test_the_pieces_are_small_and_few_meet_in_a_bank():
    weight = (torch.rand(16, 2048) < 0.3).half()
    assert sum(each.nbytes for each in pack_pieces(store(weight, "unstructured"))) < 0.43 * weight.nbytes
    stores = [words.unique() for _, offsets in parts_of(weight) for words in (offsets // 4).mT.flatten(0, 1)]
    assert sum((words % 32).bincount().max() for words in stores) < 2 * len(stores)
