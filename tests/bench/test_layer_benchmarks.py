import itertools
from dataclasses import replace

import pytest
import torch
from command_line import report
from gpus import skip_without_fp8

import zeroskip as zs
from zeroskip._bench.cases import Conv, LayerCase, Linear
from zeroskip._bench.data import random_tensor, sparse_weight
from zeroskip._bench.layers import measure_layer
from zeroskip._bench.reference import Reference
from zeroskip._bench.rivals import rival_microseconds
from zeroskip._bench.timing import cold_microseconds
from zeroskip._kernels import FAMILIES
from zeroskip._kernels.layout import layout_of

CPU = torch.device("cpu")
CASE = LayerCase(Linear(64, 128, 23), "shuffled:16", 0.75, "dense")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layer", [CASE.layer, Conv(3, 16, 32, (5, 6), stride=2)])
def test_the_check_passes_rounding_and_catches_one_wrong_element(layer, dtype):
    case = replace(CASE, layer=layer, dtype=dtype)
    weight, _ = sparse_weight(case, CPU)
    x = random_tensor(layer.input_shape, "feature_major", dtype, CPU)
    reference, y = Reference(case, x, weight), layer.dense(x, weight).contiguous()
    assert 0 < reference.check(y, "it") < 1
    for fault in (0.1, torch.nan):
        wrong = y.clone()
        wrong.view(-1)[7] += fault
        with pytest.raises(zs.ZeroskipError, match="wrong result: 1 of"):
            reference.check(wrong, "it")


def test_a_kernel_that_writes_nothing_gets_no_figure(monkeypatch):
    monkeypatch.setattr(FAMILIES["dense"], "prepare", lambda *_: lambda *tensors: None)
    with pytest.raises(zs.ZeroskipError, match="wrong result"):
        measure_layer(replace(CASE, layer=Linear(32, 48, 5)), CPU)


@pytest.mark.parametrize(
    ("command", "types"),
    [
        ("linear --tokens 5 --pattern 2:4 --precision int8", "int8 to float32"),
        (
            "conv --batch 2 --height 4 --pattern dense --precision fp8 --float-input",
            "float32 to fp8 to float32",
        ),
        ("linear --tokens 5 --pattern vector:16 --precision int8-weights", "int8-weights, float32"),
    ],
)
def test_a_layer_in_eight_bits(command, types):
    found = report("bench", command, "--in 32 --out 32 --device cpu --kernel dense")
    assert found["case"].endswith(f", {types}")
    assert found["packed_bytes"] < found["dense_bytes"] / 2
    assert found["worst_error"] <= 1


def test_an_eight_bit_kernel_that_forgets_a_scale_gets_no_figure(monkeypatch):
    prepare = FAMILIES["dense"].prepare

    def forgetful(*layer):
        step = prepare(*layer)
        return lambda x, given, y: step(x, given._replace(scales=given.scales._replace(sample=None)), y)

    monkeypatch.setattr(FAMILIES["dense"], "prepare", forgetful)
    with pytest.raises(zs.ZeroskipError, match="wrong result"):
        measure_layer(replace(CASE, precision="int8"), CPU)


@pytest.mark.gpu
def test_eight_bit_rivals():
    skip_without_fp8()
    case = LayerCase(Linear(256, 512, 24), "2:4", precision="fp8", layouts=("standard",), rivals=True)
    rivals = measure_layer(case).rivals
    assert [type(time) for time in rivals.values()] == [float] * 4, rivals


def test_inputs_have_their_layout_and_no_padding():
    assert random_tensor((23, 128), "feature_major", torch.float16, CPU).stride() == (1, 23)
    for layout in ("standard", "channels_last", "feature_major"):
        assert layout_of(random_tensor((2, 3, 4, 5), layout, torch.float16, CPU), is_linear=False) == layout


def test_uneven_groups_vary_threefold_at_the_same_sparsity():
    weight, packed = sparse_weight(replace(CASE, layer=Linear(128, 256, 1), uneven=True), CPU)
    lengths, rows = weight.count_nonzero(dim=1).unique(return_counts=True)
    assert (lengths.min(), lengths.max(), set(rows.tolist())) == (32, 96, {16})
    assert packed.sparsity == pytest.approx(0.75, abs=0.002)


def test_the_baseline_is_the_fastest_layout_and_settings_are_put_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    result = measure_layer(replace(CASE, layer=Conv(2, 16, 32, (4, 4), (1, 1)), dtype=torch.float32), CPU)
    assert result.dense_layouts.keys() == {"standard", "channels_last", "as a matrix product"}
    assert result.dense_microseconds == min(result.dense_layouts.values())
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark) == (True, False)


@pytest.mark.gpu
def test_each_timed_call_writes_its_own_output():
    x, addresses = torch.ones(1024, device="cuda"), []

    def call():
        y = x + 1
        addresses.append(y.data_ptr())
        return y

    assert cold_microseconds([call] * 3, x.device) > 0
    assert all(a != b for a, b in itertools.combinations(addresses, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [Linear(1024, 1024, 1023), Conv(8, 128, 256, (14, 14))])
def test_on_a_gpu(layer):
    result = measure_layer(LayerCase(layer, "shuffled:64", 0.75, uneven=True))
    assert result.kernel != "dense"
    assert 0 < result.worst_error <= 1
    assert min(result.microseconds, result.untuned_microseconds, result.dense_microseconds) > 0


@pytest.mark.parametrize(
    ("pattern", "sparsity", "device", "rival"),
    [
        ("unstructured", 0.9, "cpu", "torch CSR"),
        pytest.param("unstructured", 0.9, "cuda", "cuSPARSE CSR", marks=pytest.mark.gpu),
        pytest.param("2:4", None, "cuda", "cuSPARSELt, tuned", marks=pytest.mark.gpu),
        pytest.param("block:64", 0.75, "cuda", "torch BSR", marks=pytest.mark.gpu),
    ],
)
def test_rivals(pattern, sparsity, device, rival):
    dtype = torch.float16 if device == "cuda" else torch.float32
    case = LayerCase(Linear(256, 512, 64), pattern, sparsity, dtype=dtype)
    found = rival_microseconds(case, sparse_weight(case, torch.device(device))[0])
    assert isinstance(found[rival], float), found
