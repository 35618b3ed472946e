"""The lists that the "scnn" kernel reads hold the weight, and their units rule out overflow."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_cases import Case, cases

from zeroskip._formats import store
from zeroskip._kernels.scnn import lists
from zeroskip._ops.operation import describe


@settings(max_examples=40)
@given(cases(), st.sampled_from([32, 128]), st.sampled_from([1, 2]))
def test_the_lists_hold_the_weight_within_its_bounds(case, strip, copies):
    weight = torch.randn(case.weight) * (torch.rand(case.weight) < 0.3)
    packed = store(weight, "unstructured")
    problem = describe(case.operation, torch.empty(case.x), packed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lists, "_SLAB_ELEMENTS", 4000)
        values, codes, starts, units, _ = lists.lists_of(problem, packed, strip, copies)

    stride, _, dilation, groups = problem.convolution
    phase_rows, phase_columns = lists.phases(problem)
    planes, group_rows = weight.shape[1] * phase_rows * phase_columns, len(weight) // groups
    reach_rows, reach_columns = lists.reach(problem)
    is_entry = values != 0
    owner = torch.repeat_interleave(32 * starts.diff().long())[is_entry]
    values, codes = values[is_entry], codes[is_entry].long() & 0xFFFF
    slots, filter_of = copies * strip, torch.arange(strip).repeat(2)
    filter_of[lists.second_slot(torch.arange(strip), strip)] = torch.arange(strip)
    slot, plane = owner // planes * strip + filter_of[codes % slots], owner % planes
    group_slots = len(units) // groups
    row = ((reach_rows - codes // 4096) * stride[0] + plane // phase_columns % phase_rows) // dilation[0]
    column = ((reach_columns - codes % 4096 // slots) * stride[1] + plane % phase_columns) // dilation[1]
    rebuilt = torch.zeros(*weight.shape[:2], *problem.filter)
    filters = slot // group_slots * group_rows + slot % group_slots
    rebuilt[filters, plane // (phase_rows * phase_columns), row, column] = values * units[slot]
    assert torch.equal(rebuilt.view_as(weight), weight)

    sums = torch.zeros(len(units), planes).index_put_((slot, plane), values.abs(), accumulate=True)
    chunks = sums.unfold(1, min(planes, lists.MOST_PLANES), 1).sum(2)
    assert (chunks < 2**32).all()
    assert (values.abs() < 2**31).all()


def test_a_second_copy_of_the_sums_evens_out_the_banks():
    weight = torch.randn(128, 64, 3, 3) * (torch.rand(128, 64, 3, 3) < 0.1)
    packed, x = store(weight, "unstructured"), torch.empty(1, 64, 9, 9)
    problem = describe(Case(x.shape, weight.shape).operation, x, packed)

    def cycles(copies):
        banks = lists.lists_of(problem, packed, 128, copies).codes.view(-1, 32).long() % 32
        return torch.zeros_like(banks).scatter_add_(1, banks, torch.ones_like(banks)).amax(1).sum()

    busiest_banks = (weight != 0).view(4, 32, 64, 9).sum((0, 3)).amax(0)
    assert cycles(1) == busiest_banks.sum()
    assert cycles(2) < 0.7 * cycles(1)
