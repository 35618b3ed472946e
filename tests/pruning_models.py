"""Small models and data that the pruning tests share."""

import copy
import itertools

import torch
from torch import nn


def mlp(*widths):
    widths = widths or (12, 32, 32, 32, 6)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += x
        return y.relu()


def cnn():
    """With BatchNorm statistics that fit `images()`."""
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        Bottleneck(16),
        Bottleneck(16),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 5),
    )
    with torch.no_grad():
        for _ in range(30):
            model(images(8))
    return model.eval()


def images(count):
    return torch.randn(count, 3, 8, 8).cumsum(3) / 2


def state(model):
    return copy.deepcopy(model.state_dict())


def has_state(model, wanted):
    now = model.state_dict()
    return now.keys() == wanted.keys() and all(torch.equal(now[name], wanted[name]) for name in wanted)


def zero_share(weight):
    return float((weight == 0).float().mean())


def is_two_of_four(weight):
    return bool(((weight != 0).movedim(1, -1).reshape(-1, 4).sum(1) <= 2).all())
