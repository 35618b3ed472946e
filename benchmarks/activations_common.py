"""What the benchmarks of sparse activations share: layers on real inputs, and the ways to run them."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from accuracy_resnet import batches, load_model, load_photos
from torch import Tensor, nn

from zeroskip._bench.timing import cold_microseconds, cudnn_search, float32_precision, without_cudnn
from zeroskip._formats import PackedWeight, store
from zeroskip._kernels.problem import Convolution, Pool, convolved_size
from zeroskip._ops import Operation, run, tune

DEVICE = torch.device("cuda", 0)


@dataclass(frozen=True)
class Layer:
    x: Tensor
    weight: Tensor
    convolution: Convolution
    pool: Pool | None = None
    activation: str | None = None

    @property
    def zeros(self):
        return 1 - int(self.x.count_nonzero()) / self.x.numel()

    @property
    def shape(self):
        return self.x.shape, self.weight.shape, self.convolution, self.pool

    def to(self, **options):
        return replace(self, x=self.x.to(copy=True, **options), weight=self.weight.to(copy=True, **options))

    def without_zeros(self):
        """The same layer with nothing to skip."""
        return replace(self, x=self.x.masked_fill(self.x == 0, 1))

    def finish(self, y):
        y = y.relu_() if self.activation else y
        return y if self.pool is None else F.max_pool2d(y, *self.pool)

    def dense(self):
        return self.finish(F.conv2d(self.x, self.weight, None, *self.convolution))

    def sparse_call(self, kernel, *, tuned=True):
        """Like a dense layer, it may use TF32 whenever PyTorch's switch allows it."""
        packed = store(self.weight, "dense" if kernel == "ecr" else "unstructured")
        operation = Operation(self.convolution, self.activation, self.pool, None, kernel)
        if tuned:
            tune(operation, self.x, packed)
        call = partial(run, operation, self.x, PackedWeight(packed))
        call()
        return call

    def cusparse_call(self):
        """im2col, then cuSPARSE's product. The CSR matrix is built beforehand, which favours it."""
        stride, padding, dilation, groups = self.convolution
        unfold = partial(F.unfold, self.x, self.weight.shape[2:], dilation, padding, stride)
        with warnings.catch_warnings(action="ignore"):
            windows = [each.t().contiguous().to_sparse_csr() for each in unfold()[0].chunk(groups)]
        filters = [each.flatten(1).t().contiguous() for each in self.weight.chunk(groups)]
        height, width = convolved_size(self.x.shape[2:], self.weight.shape[2:], self.convolution)

        def call():
            unfold()
            parts = [torch.mm(*pair) for pair in zip(windows, filters, strict=True)]
            y = parts[0] if groups == 1 else torch.cat(parts, 1)
            return self.finish(y.view(1, height, width, -1).permute(0, 3, 1, 2))

        return call

    def errors(self, call, *, tf32=False):
        """The largest errors of this call and of cuDNN, against float64."""
        with without_cudnn():
            exact = self.to(dtype=torch.float64).dense()
        with float32_precision(tf32=tf32), cudnn_search(True):
            return [float((y - exact).abs().max()) for y in (call(), self.dense())]


def total_microseconds(calls):
    return cold_microseconds(calls, DEVICE) * len(calls)


def cudnn_microseconds(layers, dtype=torch.float32, *, tf32=False, layout=torch.channels_last):
    """The layers one after another."""
    with float32_precision(tf32=tf32), cudnn_search(True):
        return total_microseconds([each.to(dtype=dtype, memory_format=layout).dense for each in layers])


def photographs(folder, count):
    return next(batches(load_photos(folder, count)[0], DEVICE, count)).contiguous()


@torch.no_grad()
def network(name, data, resnet_weights=None):
    """ResNet-50 is trained. The others are random, with BatchNorm statistics from photographs."""
    if name == "resnet50":
        return load_model(resnet_weights, DEVICE).to(memory_format=torch.contiguous_format)
    torch.manual_seed(0)
    with DEVICE:
        model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(photographs(data / "photos/calibration", 16))
    return model.eval()


@torch.no_grad()
def convolutions(model, x):
    """Every convolution with its input, and with the max pool that comes before the next one."""
    layers = []

    def note(module, inputs):
        if isinstance(module, nn.MaxPool2d):
            layers[-1] = replace(layers[-1], pool=Pool(module.kernel_size, module.stride, module.padding))
        else:
            geometry = Convolution(module.stride, module.padding, module.dilation, module.groups)
            layers.append(Layer(inputs[0].contiguous().clone(), module.weight.detach(), geometry))

    watched = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.MaxPool2d)]
    hooks = [module.register_forward_pre_hook(note) for module in watched]
    with without_cudnn():
        model(x)
    for hook in hooks:
        hook.remove()
    return layers
