"""The pipelined kernel and its passes on a GPU, where rows are not whole, aligned runs."""

from dataclasses import replace

import pytest
import torch
from layer_cases import Case, check_family, vector_mask

import zeroskip as zs
from zeroskip._kernels import vector
from zeroskip._kernels.epilogue.realign import Rows, prepare_realign
from zeroskip._kernels.problem import NO_EPILOGUE, Convolution, Pool
from zeroskip._kernels.vector import choice
from zeroskip._kernels.vector.pipelined import Pipelined
from zeroskip._kernels.vector.unfolded import Unfolded
from zeroskip._runtime.gpu import gpu_of

pytestmark = pytest.mark.gpu

PADDED = Convolution((1, 1), (1, 1))
EPILOGUE = {"scale": True, "bias": True, "residual": "feature_major", "activation": "relu"}
SMALL_CASES = {
    "odd tokens": Case((603, 300), (130, 300), **EPILOGUE),
    "split sectors": Case((600, 300), (130, 300), bias=True),
    "split sectors in images": Case((24, 16, 5, 5), (70, 16, 3, 3), PADDED, **EPILOGUE),
    "odd lines": Case((3, 16, 7, 9), (70, 16, 3, 3), PADDED, **EPILOGUE),
    "even lines, dilated": Case((6, 8, 7, 9), (70, 8, 3, 2), Convolution((2, 1), (2, 3), (2, 3)), bias=True),
    "aligned lines": Case((4, 16, 6, 8), (70, 16, 3, 3), PADDED, **EPILOGUE),
    "strided lines": Case((5, 16, 9, 11), (70, 16, 3, 3), Convolution((2, 2), (1, 1)), **EPILOGUE),
    "pooled lines": Case((3, 16, 8, 9), (70, 16, 3, 3), PADDED, "standard", pool=Pool(3, 2, 1)),
    "odd pixels": Case((5, 40, 7, 7), (130, 40, 1, 1), **EPILOGUE),
}
MANY_TILES = {
    "one step": Case((8, 40, 56, 56), (520, 40, 1, 1), bias=True),
    "odd tokens": Case((9001, 600), (1100, 600), **EPILOGUE),
    "odd batch": Case((13, 48, 35, 33), (520, 48, 3, 3), PADDED, scale=True),
}


@pytest.fixture
def on_hopper(monkeypatch):
    if not gpu_of(torch.device("cuda", 0)).is_hopper:
        pytest.skip("only Hopper has this kernel")
    monkeypatch.setattr(choice, "_WORTH_TIMING", torch.inf)
    monkeypatch.setattr(choice, "_MOST_CONFIGS", None)
    monkeypatch.setattr(choice, "_ranked", choice._ranked.__wrapped__)
    monkeypatch.setattr(vector, "_compile_ahead", lambda problem, weight: None)


def check(case, length, dtype, **options):
    mask, pattern = vector_mask(case.weight, length, 0.3, uneven=True), f"shuffled:{length}"
    options["wanted"] = lambda config: isinstance(config, Pipelined | Unfolded)
    check_family("vector", case, mask, pattern, dtype, "cuda", **options)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("name", SMALL_CASES)
def test_small_layers_match_exactly(name):
    check(SMALL_CASES[name], 64, torch.float16, integers=True)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("name", MANY_TILES)
@pytest.mark.parametrize("length", [32, 64, 128])
def test_blocks_with_many_tiles(name, length):
    check(MANY_TILES[name], length, torch.float16, integers=True)


@pytest.mark.usefixtures("on_hopper")
def test_random_data_and_a_smooth_activation():
    check(replace(MANY_TILES["odd tokens"], activation="gelu"), 64, torch.bfloat16)


@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("tokens", [597, 600, 640])
def test_nan_beside_the_tokens_or_in_a_pruned_column_stays_out(tokens):
    weight = torch.randint(-2, 3, (128, 200)).mul(vector_mask((128, 200), 64, 0.3)).half()
    weight[:, 0] = 0
    room = torch.full((200, 648), torch.nan, dtype=torch.half, device="cuda")
    x = room.t()[:tokens]
    x[:, 1:] = torch.randint(-2, 3, (tokens, 199))
    y = zs.linear(x, zs.pack(weight.cuda(), "shuffled:64"), kernel="vector")
    assert torch.equal(y.double(), x[:, 1:].double() @ weight[:, 1:].cuda().double().t())


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("length", [2, 13, 701])
def test_small_rows_are_realigned_and_nothing_else_is_written(start, length):
    count, pitch = 11, -(-length // 8) * 8
    x = torch.randn(start + count * length, dtype=torch.half, device="cuda")[start:]
    padded = torch.nn.functional.pad(x.view(count, length), (5, pitch + 5))
    wanted = torch.stack([padded[:, shift : shift + pitch] for shift in (0, 5, 10)]).flatten()
    y, span = torch.full_like(wanted, 7), len(wanted) - 3
    wanted[span:] = 7
    rows = Rows(count, length, length, pitch, span, 3, count * pitch, first_shift=-5, shift_step=5)
    prepare_realign(rows, x.device)(x, NO_EPILOGUE, y)
    assert torch.equal(y, wanted)
