"""Prunes a pretrained CNN to a pattern that tensor cores run fast, inside an ordinary training loop.

    pip install ".[timm,demo]"
    python examples/finetune_cnn.py

The task is scikit-learn's handwritten digits. For your own, replace `digits`.
"""

import argparse
import copy

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import zeroskip as zs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model")
parser.add_argument("--epochs", type=int, default=4, help="before pruning, and again while it goes on")
parser.add_argument("--output", default="digits.safetensors")
args = parser.parse_args()
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def digits():
    """Batches to train on, and one to test on."""
    data = load_digits()
    order = torch.randperm(len(data.target))
    images = F.interpolate(torch.tensor(data.images)[order, None].float() / 8 - 1, 32, mode="bilinear")
    images, labels = images.to(device), torch.tensor(data.target)[order].to(device)
    batches = list(zip(images[360:].split(48), labels[360:].split(48), strict=True))
    return batches, images[:360].to(dtype), labels[:360]


def build_model(pretrained=False):
    return timm.create_model(args.model, pretrained=pretrained, in_chans=1, num_classes=10)


def train(model):
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for inputs, targets in batches * args.epochs:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        rates.step()
    model.eval()


@torch.no_grad()
def accuracy(model):
    return (model(images).argmax(1) == labels).float().mean().item()


torch.manual_seed(0)
batches, images, labels = digits()
steps = args.epochs * len(batches)
model = build_model(pretrained=True).to(device)
train(model)
dense = copy.deepcopy(model).to(dtype)

# The zeros grow over the first half of the steps, and stay exactly zero after that.
with zs.hold_masks(model, schedule=zs.Schedule("shuffled:64", 0.75, steps=steps // 2)):
    train(model)

fast = zs.accelerate(model.to(dtype), images[:32], cuda_graph=device == "cuda")
print(zs.explain(fast))
zs.save(fast, args.output)

loaded = zs.load(args.output, build_model, device=device)
print(zs.compare(dense, loaded, [images]))
print(f"Accuracy: {accuracy(dense):.1%} dense, {accuracy(loaded):.1%} from {args.output}.")
