"""The streamed kernel's schedule holds every weight once, where the kernel will look for it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import vector_mask

from zeroskip._formats import store
from zeroskip._kernels.vector.schedule import Shape, schedule_of


def as_the_kernel_reads_it(schedule, shape, height, width):
    gathers, length = shape.groups * shape.products, schedule.rows.shape[1] // shape.groups
    values = schedule.stages[:, : -16 * gathers].contiguous().view(torch.float16)
    values = values.view(-1, gathers, length // 8, 2, 8, 8).transpose(3, 4).reshape(-1, gathers, length, 16)
    stage_rows = schedule.stages[:, -16 * gathers :].view(-1, 16, gathers).mT + torch.arange(16) % 8
    assert torch.equal(stage_rows % 8, torch.arange(16).expand_as(stage_rows) % 8)
    matrix = torch.zeros(height + 1, width + 1)
    for band, rows in enumerate(schedule.rows):
        rows = rows.view(-1, length).repeat(shape.products, 1)
        for stage in range(schedule.starts[band], schedule.starts[band + 1]):
            # Past a stage lie zeros. A row that was never loaded may hold anything.
            columns = torch.cat([schedule.columns[stage], torch.full((8,), width)])[stage_rows[stage]]
            assert (columns >= 0).all()
            matrix.index_put_((rows[:, :, None], columns[:, None]), values[stage].float(), accumulate=True)
    assert not matrix[height].any()
    assert not matrix[:, width].any()
    return matrix[:height, :width]


@settings(max_examples=40)
@given(
    st.sampled_from([2, 4, 8, 16, 32]),
    st.tuples(st.integers(1, 300), st.integers(1, 200)),
    st.sampled_from([0.0, 0.03, 0.3, 2.0]),
    st.builds(Shape, st.sampled_from([4, 8]), st.sampled_from([64, 128]), st.sampled_from([1, 2])),
)
def test_any_mask_is_kept_whole(length, size, density, shape):
    weight = (torch.randn(size) * vector_mask(size, length, density, uneven=True)).half()
    schedule = schedule_of(store(weight, f"shuffled:{length}"), shape)
    assert (schedule.starts.diff() > 0).all()
    assert torch.equal(as_the_kernel_reads_it(schedule, shape, *size), weight.float())


@pytest.mark.parametrize(
    ("length", "density", "shape"), [(32, 0.25, Shape(8, 128, 2)), (16, 0.1, Shape(16, 128, 1))]
)
def test_a_random_mask_wastes_at_most_one_stage(length, density, shape):
    weight = vector_mask((256, 2048), length, density, shuffled=False).half()
    schedule = schedule_of(store(weight, f"vector:{length}"), shape)
    assert len(schedule.stages) <= -(-density * 2048 // (16 * shape.products)) + 1
