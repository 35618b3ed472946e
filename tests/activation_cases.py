"""Checks that both families for sparse activations must pass."""

import torch
import torch.nn.functional as F
from layer_cases import Case, assert_as_accurate, check_family

import zeroskip as zs
from zeroskip._kernels.problem import Convolution, Pool

DEVICE = "cuda"
PADDED = Convolution((1, 1), (1, 1))
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

LAYERS = [
    Case((1, 160, 14, 14), (136, 160, 3, 3), PADDED, "standard", scale=True, bias=True, activation="relu"),
    Case((2, 40, 9, 17), (72, 20, 3, 3), PADDED._replace(groups=2), "channels_last", residual="standard"),
    Case((1, 3, 37, 41), (64, 3, 7, 7), Convolution((2, 2), (3, 3)), "standard", pool=Pool(3, 2, 1)),
    Case((1, 600, 7, 7), (300, 600, 1, 1), layout="standard", residual="standard", activation="relu"),
    Case((1, 64, 14, 14), (148, 64, 1, 1), Convolution((2, 2)), "sliced"),
    Case((1, 3000), (530, 3000), layout="standard", bias=True),
    Case((37, 300), (130, 300), bias=True),
    Case((2, 130, 5, 9), (84, 65, 1, 1), Convolution(groups=2), "standard", scale=True),
]
POOLED_LAYERS = [
    Case((1, 48, *image), (40, 48, 3, 3), PADDED, "standard", bias=True, activation=activation, pool=pool)
    for image, activation, pool in [
        ((14, 14), "relu", Pool(2, 2, 0)),
        ((15, 9), None, Pool(2, 2, 0)),
        ((13, 16), "relu", Pool(3, 2, 1)),
        ((9, 9), None, Pool(3, 1, 1)),
        ((11, 11), None, Pool(2, 3, 0)),
        ((9, 9), "relu", Pool(5, 1, 2)),
    ]
]

_PATTERNS = {"ecr": "dense", "scnn": "unstructured"}


def check(kernel, case, dtype, *, density=1.0, input_zeros=0.6, **options):
    mask = torch.rand(case.weight) < density
    check_family(kernel, case, mask, _PATTERNS[kernel], dtype, DEVICE, input_zeros=input_zeros, **options)


def sparse_random(shape, zeros):
    return torch.randn(shape, device=DEVICE) * (torch.rand(shape, device=DEVICE) >= zeros)


def convolver(kernel, weight, **options):
    packed = zs.pack(weight, _PATTERNS[kernel])
    return lambda x: zs.conv2d(x, packed, padding=1, kernel=kernel, **options)


def assert_convolves(result, x, weight):
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    assert_as_accurate(result, exact, F.conv2d(x, weight, padding=1))


def check_replay_with_new_data(kernel, weight):
    run, x = convolver(kernel, weight), sparse_random((1, weight.shape[1], 14, 14), 0.9)
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    for zeros in (0.0, 1.0, 0.5):
        x.copy_(sparse_random(x.shape, zeros))
        graph.replay()
        assert_convolves(y, x, weight)


def check_reproducible(kernel, weight):
    run, x = convolver(kernel, weight), sparse_random((1, weight.shape[1], 14, 14), 0.5)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first = run(x)
        assert all(torch.equal(run(x), first) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(before)


def check_a_value_that_is_not_finite(kernel, weight, value):
    """It reaches the outputs that a nonzero weight leads it to, pooled or not, and disturbs no others."""
    x = sparse_random((1, weight.shape[1], 14, 14), 0.5)
    finite, marker = x.clone(), torch.zeros_like(x)
    x[0, 3, 5, 6], finite[0, 3, 5, 6], marker[0, 3, 5, 6] = value, 0, 1
    met = F.conv2d(marker.cpu().double(), weight.cpu().double(), padding=1).to(x)
    wanted = torch.where(met != 0, met * value, F.conv2d(finite, weight, padding=1))
    close = {"equal_nan": True, "atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(convolver(kernel, weight)(x), wanted, **close)
    torch.testing.assert_close(convolver(kernel, weight, max_pool=2)(x), F.max_pool2d(wanted, 2), **close)
