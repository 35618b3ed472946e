"""The lists that the "scnn" kernel reads hold the weight, and its bounds rule out overflow."""

import pytest
import torch
from hypothesis import given, settings
from layer_cases import cases

import zeroskip as zs
from zeroskip._kernels.scnn import lists
from zeroskip._ops.operation import describe


@settings(max_examples=40)
@given(cases())
def test_the_lists_hold_the_weight_within_its_bounds(case):
    weight = torch.randn(case.weight) * (torch.rand(case.weight) < 0.3)
    packed = zs.pack(weight, "unstructured")
    problem = describe(case.operation, torch.empty(case.x), packed, None, None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lists, "_SLAB_ELEMENTS", 4000)
        values, codes, starts, bounds, _ = lists.lists_of(problem, packed, 32)

    stride, _, dilation, groups = problem.convolution
    phase_rows, phase_columns = lists.phases(problem)
    planes, group_rows = weight.shape[1] * phase_rows * phase_columns, len(weight) // groups
    owner, codes = torch.repeat_interleave(starts.diff().long()), codes.long() & 0xFFFF
    slot, plane = owner // planes * 32 + (codes & 255), owner % planes
    group_slots = len(bounds) // groups
    row = ((codes >> 8 & 15) * stride[0] + plane // phase_columns % phase_rows) // dilation[0]
    column = ((codes >> 12) * stride[1] + plane % phase_columns) // dilation[1]
    rebuilt = torch.zeros(*weight.shape[:2], *problem.filter)
    filters = slot // group_slots * group_rows + slot % group_slots
    rebuilt[filters, plane // (phase_rows * phase_columns), row, column] = values
    assert torch.equal(rebuilt.view_as(weight), weight)

    sums = torch.zeros(len(bounds), planes).index_put_((slot, plane), values.abs(), accumulate=True)
    chunks = sums.unfold(1, min(planes, lists.MOST_PLANES), 1).sum(2)
    assert (chunks < bounds[:, None]).all()
    assert (2 * values.abs() < bounds[slot]).all()
