"""How gathered.cu's weight is ordered and when that kernel is chosen, with no GPU."""

import pytest
import torch
from compile_checks import assert_compiles_cleanly
from unstructured_cases import uneven_mask

from zeroskip._formats import store
from zeroskip._kernels import FAMILIES, problem
from zeroskip._kernels.problem import Convolution
from zeroskip._kernels.tetris.gathered import Gathered
from zeroskip._kernels.tetris.octets import steps_of
from zeroskip._kernels.unstructured.direct import Direct
from zeroskip._kernels.unstructured.work import held_configs
from zeroskip._ops import Operation
from zeroskip._ops.operation import describe
from zeroskip._runtime.gpu import Gpu

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 50 << 20)
A10 = Gpu("A10", (8, 6), 72, 99 * 1024, 6 << 20)
T4 = Gpu("T4", (7, 5), 40, 64 * 1024, 4 << 20)
COLUMNS, ZEROS_AT = 200, 600
CELLS = 3 * torch.arange(COLUMNS)


def cells_read(steps):
    return steps[..., -64:][..., 1::2] // 16


def unpacked(steps, filters):
    """[tiles, filters, cells], by the operands' layouts in the PTX manual."""
    found = torch.zeros(len(steps), filters, ZEROS_AT + 8)
    values, metadata = steps[..., :-64].view(torch.half).float(), steps[..., -64::2]
    for index in range(values.shape[2]):
        tile, lane, register, half = index // 256, index // 8 % 32, index // 2 % 4, index % 2
        g, q, h, quad = lane // 4, lane % 4, register % 2, lane % 4 + register // 2 * 4
        place = metadata[..., 4 * g + 2 * tile + quad // 4] >> 16 * h + 4 * q + 2 * half & 3
        cells = cells_read(steps).gather(2, (4 * quad + place).long()[..., None])[..., 0]
        found[:, g * filters // 8 + 2 * tile + h].scatter_add_(1, cells.long(), values[..., index])
    return found


@pytest.mark.parametrize("filters", [16, 32])
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_the_steps_hold_the_weight_and_have_no_bank_conflicts(filters, density):
    shape = (3 * filters, COLUMNS)
    tiles = (torch.randn(shape) * uneven_mask(shape, density)).half().view(3, filters, COLUMNS)
    steps, expected = steps_of(tiles, CELLS, ZEROS_AT), torch.zeros(3, filters, ZEROS_AT + 8)
    expected[..., CELLS] = tiles.float()
    assert torch.equal(unpacked(steps, filters), expected)
    assert (cells_read(steps) % 8 == torch.arange(32) % 8).all()


@pytest.mark.parametrize(("density", "most"), [(0.02, 0.45), (0.1, 0.95), (0.2, 1.1)])
def test_unused_columns_go_and_nearly_all_quads_fill(density, most):
    tiles = (torch.rand(4, 16, 1280) < density).half()
    assert steps_of(tiles, torch.arange(1280), 1280).shape[1] <= most * 40


@pytest.fixture
def layer(monkeypatch):
    def described(dtype=torch.float16, gpu=H100):
        monkeypatch.setattr(problem, "gpu_of", lambda device: gpu)
        weight = store((torch.rand(96, 80, 3, 3) < 0.1).to(dtype), "unstructured")
        x = torch.empty(1, 80, 19, 19, dtype=dtype)
        return describe(Operation(Convolution(padding=(1, 1))), x, weight), weight

    return described


@pytest.mark.parametrize(
    ("dtype", "gpu", "saves_memory", "is_first"),
    [
        (torch.bfloat16, H100, False, True),
        (torch.bfloat16, H100, True, False),
        (torch.float32, H100, False, False),
        (torch.float16, T4, False, False),
    ],
)
def test_it_is_the_first_guess_for_one_image_where_it_can_run(layer, dtype, gpu, saves_memory, is_first):
    described, weight = layer(dtype, gpu)
    weight.saves_memory = saves_memory
    kinds = [type(config) for config in FAMILIES["tetris"].configs(described, weight)]
    assert kinds[0] is Gathered if is_first else Gathered not in kinds


@pytest.mark.parametrize(
    ("dtype", "gpu", "config", "steps"),
    [
        (torch.float16, H100, Gathered((2, 2), 2, 4, 2, cluster=2), 12),
        (torch.bfloat16, A10, Gathered((1, 2), 1, 2, 1, stages=2), 11),
    ],
)
def test_it_compiles_to_sparse_products_without_spills(layer, dtype, gpu, config, steps):
    described, _ = layer(dtype, gpu)
    schedule = config.schedule(described, config.planes(described), steps)
    assert_compiles_cleanly(config.variant(described, **schedule.constants), gpu.architecture, "HMMA.SP")


def test_a_weight_in_three_forms_gets_no_fourth(layer):
    described, weight = layer()
    held = held_configs(weight, described)
    held |= {Gathered((1, width), 2, 1, 1) for width in (1, 2, 3)}
    assert {
        each for each in FAMILIES["tetris"].configs(described, weight) if type(each) is not Direct
    } == held
