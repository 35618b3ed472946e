"""Takes a checkpoint that another tool pruned, and makes it smaller and, where it can, faster.

    pip install ".[timm]"
    python examples/pruned_elsewhere.py [--checkpoint FILE --model NAME]

With no checkpoint it first writes one, as a training script that uses torch.nn.utils.prune would.
"""

import argparse
from pathlib import Path

import timm
import torch
from torch.nn.utils import prune

import zeroskip as zs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="resnet18.a1_in1k", help="the checkpoint's architecture, in timm")
parser.add_argument("--checkpoint", type=Path, help="from torch's pruning, ASP, ModelOpt or any other tool")
parser.add_argument("--output", type=Path, default="pruned.safetensors")
args = parser.parse_args()
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def write_checkpoint(path):
    """It holds `module.` prefixes, the unmasked weights, and the masks beside them."""
    model = timm.create_model(args.model, pretrained=True)
    convs = [(module, "weight") for module in model.modules() if isinstance(module, torch.nn.Conv2d)]
    prune.global_unstructured(convs, prune.L1Unstructured, amount=0.7)
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 90, "state_dict": state}, path)
    return path


checkpoint = args.checkpoint or write_checkpoint(args.output.with_suffix(".pth"))

model = timm.create_model(args.model)
model.load_state_dict(zs.read_checkpoint(checkpoint))
model = model.to(device, dtype).eval()

# No pattern is named: it is found in the zeros, and nothing more is pruned.
images = torch.randn(64, *model.pretrained_cfg["input_size"], device=device, dtype=dtype)
fast = zs.accelerate(model, images[:1], cuda_graph=device == "cuda")
print(zs.explain(fast))
print(zs.compare(model, fast, images.split(1)))

zs.save(fast, args.output)
print(", ".join(f"{path}: {path.stat().st_size / 1e6:.1f} MB" for path in (checkpoint, args.output)))
