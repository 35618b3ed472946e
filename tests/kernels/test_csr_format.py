"""The gap-coded rows of the kernel for one token, with no GPU."""

import pytest
import torch
from unstructured_cases import uneven_mask

from zeroskip._formats import store
from zeroskip._kernels.csr.gaps import pack_gaps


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
