"""The stride-packed format, its two reorderings and the tiles' tables, with no GPU."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from unstructured_cases import DTYPES, uneven_mask

from zeroskip._formats import store
from zeroskip._kernels.unstructured.bitmask import bitmask_tensors, longest_run
from zeroskip._kernels.unstructured.lists import Packing, pack_lists
from zeroskip._kernels.unstructured.tiles import Tiling, axis_of, tables_of

TAPS, PLANE = tuple(range(9)), 11
PAPER = Packing(2, 1, 32, 1, 1, 1, 32, PLANE, TAPS, 4, orders_banks=True, groups_filters=True)


def steps_of(lists, packing, dtype):
    """For each step: its block, its stage, its first list, and the cells and values of [lists, nonzeros]."""
    stages = (len(lists.starts) - 1) // len(lists.rows)
    for chunk, start in enumerate(lists.starts[:-1].tolist()):
        header = lists.units[start:].flatten()[: packing.warps * packing.passes + 1].tolist()
        for number, bounds in enumerate(itertools.pairwise(header)):
            warp, pass_ = divmod(number, packing.passes)
            for step in range(*bounds, packing.lists):
                units = lists.units[start + step :][: packing.lists]
                if dtype == torch.float32:
                    cells, values = units[:, ::2] // packing.cell_bytes, units.view(dtype)[:, 1::2]
                else:
                    cells, values = units >> 16 & 0xFFFF, units.view(dtype)[:, ::2]
                yield *divmod(chunk, stages), (pass_ * packing.warps + warp) * packing.lists, cells, values


@settings(max_examples=25)
@given(
    st.sampled_from(DTYPES),
    st.sampled_from([(1, 3), (4, 2), (32, 1)]),
    st.sampled_from([1, 2]),
    st.sampled_from([(1, 1), (4, 1), (4, 2)]),
    st.sampled_from([0, 0.15, 1]),
    st.booleans(),
)
def test_the_lists_hold_the_weight(dtype, walk, splits, grouping, density, reorders):
    (in_step, passes), (groups, merged), shape = walk, grouping, (20, 5, 3, 3)
    weight = (torch.randn(shape) * uneven_mask(shape, density)).to(dtype)
    packing = Packing(2, passes, in_step, splits, groups, merged, 3, PLANE, TAPS, 16, reorders, reorders)
    lists, found = pack_lists(store(weight, "unstructured"), packing), torch.zeros_like(weight)
    for block, stage, first_list, cells, values in steps_of(lists, packing, dtype):
        for lane, i in values.nonzero().tolist():
            row = int(lists.rows[block, (first_list + lane) // splits])
            channel, tap = divmod(int(cells[lane, i]), PLANE)
            first_channel = row // (20 // groups) % merged * 5
            found[row, 3 * stage + channel - first_channel, tap // 3, tap % 3] += values[lane, i]
    assert torch.equal(found, weight)


@pytest.fixture
def uneven():
    return store(torch.randn(128, 64, 3, 3) * (torch.rand(128, 64, 3, 3) < 0.2 * torch.rand(128, 1, 1, 1)))


def test_the_bank_order_removes_conflicts_and_adds_nothing(uneven):
    def loads(packing):
        lists, total = pack_lists(uneven, packing), 0
        for *_, cells, values in steps_of(lists, packing, torch.float32):
            for own, kept in zip(cells.T, values.T != 0, strict=True):
                total += int(torch.bincount(own[kept].unique() % 32, minlength=1).max())
        return total, len(lists.units)

    (ordered, size), (plain, plain_size) = loads(PAPER), loads(replace(PAPER, orders_banks=False))
    assert ordered < 0.6 * plain
    assert size == plain_size


def test_grouping_filters_removes_padding(uneven):
    grouped, plain = (pack_lists(uneven, replace(PAPER, groups_filters=each)) for each in (True, False))
    assert len(grouped.units) < 0.75 * len(plain.units)


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(1, 4)] * 4),
    st.tuples(*[st.integers(1, 4)] * 4),
    st.sampled_from([(1, 32, 1), (4, 8, 4), (8, 1, 32)]),
    st.booleans(),
)
def test_a_slot_plus_a_tap_is_the_input_that_they_meet_at(rows, columns, mapping, samples_first):
    """An axis is its outputs, taps, stride and dilation."""
    wide = mapping[0]
    tile = (2 * wide, rows[0], columns[0])
    tables = tables_of(Tiling(tile, axis_of(*rows), axis_of(*columns), *mapping, samples_first, (0, 1, 2)))
    inputs = {index: tuple(place) for *place, index in tables.cells}
    assert [tuple(each[:3]) for each in tables.outputs] == list(itertools.product(*map(range, tile)))
    assert max(tables.slots) + max(tables.tap_offsets) < tables.plane
    for sample, row, column, index in tables.outputs:
        met = [inputs[tables.slots[index // wide] + offset] for offset in tables.tap_offsets]
        assert met == [
            (sample - index % wide, row * rows[2] + r * rows[3], column * columns[2] + s * columns[3])
            for r, s in itertools.product(range(rows[1]), range(columns[1]))
        ]


def test_the_table_of_starts_counts_the_values_before_each_segment():
    mask = uneven_mask((21, 300), 0.2)
    weight = store(mask.float(), "unstructured")
    starts = bitmask_tensors(weight)[2]
    for row, segment in itertools.product(range(21), range(4)):
        before = mask[:row].sum() + mask[row, : 128 * segment].sum()
        assert starts[row // 16, segment, row % 8, row % 16 // 8] == before
    assert longest_run(weight, 2) == mask[:, :256].sum(1).max()
