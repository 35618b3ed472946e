"""The banded kernel's stages hold every weight once, where the kernel will look for it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import vector_mask

from zeroskip._formats import store
from zeroskip._kernels.vector.slices import HEADER_BYTES, slices_of

LANES = torch.arange(32)


def header_of(schedule):
    words = schedule.stages[:, :HEADER_BYTES].contiguous().view(torch.int32).long()
    slots, metadata, products = words.split([64, 128, 16], 1)
    return slots.view(-1, 16, 4), metadata.view(-1, 16, 4, 2), products


def as_the_kernel_reads_it(schedule, height, width):
    slots, metadata, products = header_of(schedule)
    assert torch.equal(products >> 16, (products[:, ::4] >> 16).repeat_interleave(4, 1))
    # Stage, warp, product, lane.
    is_run = torch.arange(4) < (products >> 16 & 255)[..., None]
    is_taken = (slots[..., None] >> LANES & 1) * is_run[..., None]
    named = metadata.mT.reshape(-1, 16, 4, 2)[..., LANES // 16] >> LANES % 16 * 2 & 3
    assert (named[..., ::2] < named[..., 1::2]).all()
    vector = (products & 0xFFFF)[..., None, None] + is_taken.flatten(2).cumsum(2).view_as(is_taken) - 1

    stage, warp, product, lane = taken = is_taken.nonzero(as_tuple=True)
    slice_ = products[stage, warp] >> 24 + 2 * product & 3
    columns = schedule.columns[stage, 32 * slice_ + lane // 16 * 16 + lane % 8 // 2 * 4 + named[taken]]
    band = torch.repeat_interleave(schedule.starts.diff())[stage]
    rows = schedule.rows.view(-1, 16, 2, 8)[band, warp, lane // 8 % 2]
    values = schedule.stages[:, HEADER_BYTES:].contiguous().view(torch.float16).unflatten(1, (-1, 8))
    matrix = torch.zeros(height + 1, width + 1)
    matrix.index_put_((rows, columns[:, None]), values[stage, vector[taken]].float(), accumulate=True)
    return matrix[:height, :width]


@settings(max_examples=20)
@given(
    st.sampled_from([2, 4, 8, 16]),
    st.tuples(st.integers(1, 300), st.integers(1, 200)),
    st.sampled_from([0.0, 0.03, 0.3, 2.0]),
    st.sampled_from([9216, 20480]),
)
def test_any_mask_is_kept_whole(length, size, density, room):
    weight = (torch.randn(size) * vector_mask(size, length, density, uneven=True)).half()
    schedule = slices_of(store(weight, f"shuffled:{length}"), room)
    assert (schedule.starts.diff() > 0).all()
    assert schedule.stages.shape[1] <= room
    assert torch.equal(as_the_kernel_reads_it(schedule, *size), weight.float())


@pytest.mark.parametrize("length", [4, 8])
def test_a_team_multiplies_little_more_than_the_columns_that_it_keeps(length):
    weight = vector_mask((256, 2048), length, 0.1, shuffled=False).half()
    products = header_of(slices_of(store(weight, f"vector:{length}"), 20480))[2][:, ::4] >> 16 & 255
    assert 32 * products.sum() < 1.12 * 4 * 2048 * (1 - 0.9 ** (64 / length))
