"""One-shot pruning of timm/resnet50.a1_in1k, judged on photographs that took no part in it.

    python benchmarks/accuracy_resnet.py DATA unstructured,0.5 2:4 unstructured,0.75,budget auto,1.1

DATA holds photos/calibration and photos/test: 224 x 224 JPEG files named <ImageNet class>_<id>.jpg. A case
is a pattern, then its sparsity (the speed-up for "auto"), then "budget", "permute" or a method. After
"auto" may come the patterns to choose from, as in auto,1.2,2:4,shuffled:64.
"""

import argparse
import copy
import json
import random
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import zeroskip as zs
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import channels_last, compiled, race_models

BATCH = 32


def load_photos(folder, count=None):
    """Pixels as uint8 [photo, height, width, colour], and the classes."""
    paths = sorted(folder.glob("*.jpg"))
    random.Random(0).shuffle(paths)
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths[:count]])
    return torch.from_numpy(pixels), torch.tensor([int(path.name.split("_")[0]) for path in paths[:count]])


def batches(pixels, device, size=BATCH):
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)
    for part in pixels.split(size):
        yield ((part.to(device) / 255 - mean) / deviation).permute(0, 3, 1, 2)


def load_model(weights, device):
    model = timm.create_model("resnet50.a1_in1k", pretrained=weights is None)
    if weights is not None:
        model.load_state_dict(load_file(weights))
    return model.eval().to(device, memory_format=torch.channels_last)


@torch.no_grad()
def logits(model, pixels, device, dtype=torch.float32):
    parts = batches(pixels, device, 4 if device == "cpu" else BATCH)
    return torch.cat([model(x.to(dtype)).float().cpu() for x in parts])


def scores(got, dense, labels):
    return {
        "agreement": round(100 * (got.argmax(1) == dense.argmax(1)).float().mean().item(), 1),
        "top1": round(100 * (got.argmax(1) == labels).float().mean().item(), 1),
        "kl": round(F.kl_div(got.log_softmax(1), dense.softmax(1), reduction="batchmean").item(), 4),
    }


def prune_case(model, case, calibration):
    pattern, *words = case.split(",")
    options = {"dtype": torch.float16} if pattern == "auto" and calibration[0].is_cuda else {}
    for word in words:
        if word in ("budget", "permute"):
            options[word] = True
        elif ":" in word or word == "unstructured":
            options.setdefault("candidates", []).append(word)
        elif word[0].isdigit():
            options["speedup" if pattern == "auto" else "sparsity"] = float(word)
        else:
            options["method"] = word
    return zs.prune(model, pattern, calibration=calibration, **options)


def microseconds(model, example):
    return race_models([(model, example)], example.device, device_time=True)[0]


@torch.no_grad()
def dense_microseconds(dense, example):
    """Under torch.compile with freezing, channels-last, with cuDNN's search."""
    model, example = channels_last(copy.deepcopy(dense).to(example.dtype), example)
    with cudnn_search(True):
        return microseconds(compiled(model, example), example)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--weights", help="a safetensors file, in place of the download")
    parser.add_argument("--photos", type=int, default=256, help="for calibration")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--speed", action="store_true", help="accelerate each model, then time and score that"
    )
    args = parser.parse_args()

    dense = load_model(args.weights, args.device)
    calibration = list(batches(load_photos(args.data / "photos/calibration", args.photos)[0], args.device))
    test, labels = load_photos(args.data / "photos/test")
    reference = logits(dense, test, args.device)
    print(json.dumps({"case": "dense", **scores(reference, reference, labels)}), flush=True)
    example = calibration[0].contiguous().to(torch.float32 if args.device == "cpu" else torch.float16)
    peer = dense_microseconds(dense, example) if args.speed else None
    for case in args.cases:
        model = copy.deepcopy(dense)
        start = time.perf_counter()
        report = prune_case(model, case, calibration)
        cost = {
            "seconds": round(time.perf_counter() - start, 1),
            "host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
            "multiplies_saved": round(report.multiplies_saved, 3),
        }
        if args.speed:
            model = zs.accelerate(model.to(example.dtype), example, cuda_graph=example.is_cuda)
            cost["speedup"] = round(peer / microseconds(model, example), 2)
            cost["patterns"] = Counter(layer.pattern for layer in report.layers)
        dtype = example.dtype if args.speed else torch.float32
        result = scores(logits(model, test, args.device, dtype), reference, labels)
        print(json.dumps({"case": case, **result, **cost}), flush=True)


if __name__ == "__main__":
    main()
