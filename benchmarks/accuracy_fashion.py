"""Accuracy against measured speed for each pattern, on a CNN that is fine-tuned on Fashion-MNIST.

    python benchmarks/accuracy_fashion.py train OUT --data /usr/share/datasets/fashion-mnist
    python benchmarks/accuracy_fashion.py time OUT
    python benchmarks/accuracy_fashion.py plot OUT

`train` leaves each model's weights and accuracy in the folder OUT, `time` adds its speed on an otherwise idle
GPU, and `plot` draws OUT/fashion.png. Narrower dense networks are the rivals, and every model is trained for
the same number of epochs in all.
"""

import argparse
import functools
import gzip
import json
import multiprocessing
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import zeroskip as zs
from zeroskip._bench.whole import race_models

WIDTHS = {
    "dense": (64, 128, 256),
    "dense,0.5": (48, 88, 176),
    "dense,0.75": (32, 64, 128),
    "dense,0.9": (24, 40, 80),
}
"""The narrower networks drop about as many multiplies as their names say."""
PATTERNS = ("shuffled:64", "vector:64", "block:64", "unstructured")
PRUNED = [*(f"{pattern},{sparsity}" for pattern in PATTERNS for sparsity in (0.75, 0.9)), "2:4"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 512


def network(case):
    layers, inputs = [], 1
    for stage, width in enumerate(WIDTHS.get(case, WIDTHS["dense"])):
        layers += [nn.MaxPool2d(2)] if stage else []
        for _ in range(2):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            inputs = width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))
    return model.to(DEVICE, memory_format=torch.channels_last)


@functools.cache
def read_split(folder, split, count):
    def read(kind, header):
        return torch.tensor(
            np.frombuffer(
                gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
            )
        )

    images = read("images-idx3", 16).view(-1, 1, 28, 28)[:count].to(DEVICE) / 255
    return images, read("labels-idx1", 8)[:count].long().to(DEVICE)


class Augmented:
    """Shuffled batches, flipped at random and shifted by up to two pixels."""

    def __init__(self, images, labels):
        self.images, self.labels = F.pad(images, (2, 2, 2, 2)), labels

    def __len__(self):
        return max(1, len(self.labels) // BATCH)

    def __iter__(self):
        order = torch.randperm(len(self.labels), device=DEVICE)
        window, count = torch.arange(28, device=DEVICE), len(order)
        top, left = torch.randint(5, (2, count, 1), device=DEVICE)
        columns = left + torch.where(torch.rand(count, 1, device=DEVICE) < 0.5, window, 27 - window)
        images = self.images[order.view(-1, 1, 1), 0, (top + window).unsqueeze(2), columns.unsqueeze(1)]
        return iter(
            list(zip(images.unsqueeze(1).split(BATCH), self.labels[order].split(BATCH), strict=True))[
                : len(self)
            ]
        )


def save(model, path):
    np.savez_compressed(
        path, **{k: (v.half() if v.ndim > 1 else v).cpu().numpy() for k, v in model.state_dict().items()}
    )


def load(case, path):
    model = network(case)
    model.load_state_dict({name: torch.from_numpy(value) for name, value in np.load(path).items()})
    return model


def train_case(args, case):
    """The case "start" is the dense network from which "dense" and the pruned ones are trained on."""
    torch.manual_seed(args.seed)
    batches = Augmented(*read_split(args.data, "train", args.images))
    fresh = case == "start" or case.startswith("dense,")
    model = network(case) if fresh else load(case, args.out / "start.npz")
    epochs = args.epochs * fresh + args.finetune_epochs * (case != "start")
    schedule = None
    if case != "start" and case not in WIDTHS:
        pattern, *words = case.split(",")
        sparsity = float(words[0]) if words else None
        if "one-shot" in words:
            zs.prune(
                model, pattern, sparsity, calibration=read_split(args.data, "train", args.images)[0][:1024]
            )
        else:
            schedule = zs.Schedule(pattern, sparsity, steps=max(1, epochs * len(batches) * 2 // 5))
    zs.finetune(
        model,
        batches,
        epochs=epochs,
        lr=args.lr,
        schedule=schedule,
        loss=lambda output, batch: F.cross_entropy(output, batch[1], label_smoothing=0.1),
        autocast=torch.bfloat16 if DEVICE == "cuda" else None,
    )
    save(model, args.out / f"{stem(case)}.npz")
    images, labels = read_split(args.data, "t10k", args.images)
    with torch.no_grad():
        answers = torch.cat([model.eval()(part).argmax(1) for part in images.split(1000)])
    record(args.out, case, accuracy=round(100 * (answers == labels).float().mean().item(), 2))


def stem(case):
    return case.replace(":", "-").replace(",", "_")


def record(folder, case, **figures):
    path = folder / f"{stem(case)}.json"
    known = json.loads(path.read_text()) if path.exists() else {"case": case}
    path.write_text(json.dumps(known | figures))
    print(known | figures, flush=True)


def train(args):
    args.out.mkdir(parents=True, exist_ok=True)
    cases = args.cases or [*WIDTHS, *PRUNED]
    narrow = [case for case in cases if case.startswith("dense,")]
    with multiprocessing.get_context("spawn").Pool(
        args.jobs, read_split, (args.data, "train", args.images)
    ) as pool:
        start = [] if (args.out / "start.npz").exists() else [pool.apply_async(train_case, (args, "start"))]
        jobs = [pool.apply_async(train_case, (args, case)) for case in narrow]
        for job in start:
            job.get()
        jobs += [pool.apply_async(train_case, (args, case)) for case in cases if case not in narrow]
        for job in jobs:
            job.get()


def time(args):
    """Every model, the dense ones too, runs in float16 through `zs.accelerate`."""
    example = torch.rand(256, 1, 28, 28, device=DEVICE, dtype=torch.float16)
    for case in args.cases or [*WIDTHS, *PRUNED]:
        model = load(case, args.out / f"{stem(case)}.npz").half().eval()
        fast = zs.accelerate(model, example, cuda_graph=example.is_cuda)
        kernels = [layer.kernel for layer in zs.explain(fast).layers]
        error = zs.compare(model, fast, [example]).relative_error
        record(
            args.out,
            case,
            microseconds=round(race_models([(fast, example)], example.device, device_time=True)[0], 1),
            kernels=kernels,
            error=round(error, 4),
        )


def plot(args):
    import matplotlib.pyplot as plt

    results = {
        result["case"]: result
        for result in (json.loads(path.read_text()) for path in sorted(args.out.glob("*.json")))
    }
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for family, marker in zip(("dense", *PATTERNS, "2:4"), "osD^vP", strict=True):
        cases = [case for case in [*WIDTHS, *PRUNED] if case.split(",")[0] == family]
        points = [
            (results["dense"]["microseconds"] / results[x]["microseconds"], results[x]["accuracy"])
            for x in cases
        ]
        axes.plot(
            *zip(*points, strict=True),
            marker=marker,
            label="dense, narrower" if family == "dense" else family,
        )
        for case, point in zip(cases, points, strict=True):
            if "," in case:
                axes.annotate(
                    f"{float(case.split(',')[1]):.0%}", point, (4, 4), textcoords="offset points", fontsize=7
                )
    axes.set(xlabel="measured speed over the dense network (float16, batch 256)", ylabel="test accuracy, %")
    axes.set_title("Fashion-MNIST; each label is the share of multiplies removed", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out / "fashion.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["train", "time", "plot"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", help="such as shuffled:64,0.75 or shuffled:64,0.75,one-shot")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--finetune-epochs", type=int, default=7)
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--images", type=int, help="fewer images, for a quick trial")
    parser.add_argument("--jobs", type=int, default=5, help="processes that share the GPU")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    {"train": train, "time": time, "plot": plot}[args.step](args)


if __name__ == "__main__":
    main()
