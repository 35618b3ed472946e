"""What `finetune`'s defaults keep of a small BERT's accuracy on SST-2.

    python benchmarks/accuracy_trained.py DATA shuffled:64,0.75 unstructured,0.9,schedule blocks,2

DATA holds text/sst2-train-full.tsv and text/sst2-dev.tsv. A case is a pattern and its sparsity, which a
calibrated `prune` reaches, or with "schedule" a `Schedule`. "budget" lets the layers share the sparsity.
"blocks,2" is the dense rival: the first two blocks alone, under the same recipe.
"""

import argparse
import copy
import multiprocessing
import tempfile
import time
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import zeroskip as zs

DEVICE, AUTOCAST = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", None)


def read_split(args, name):
    """Batches of sentences of about one length."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines = (args.data / f"text/sst2-{name}.tsv").read_text().splitlines()[1:][: args.sentences]
    rows = sorted((line.split("\t") for line in lines), key=lambda row: len(row[0]))
    batches = []
    for start in range(0, len(rows), args.batch):
        sentences, labels = zip(*rows[start : start + args.batch], strict=True)
        inputs = tokenizer(list(sentences), padding=True, pad_to_multiple_of=8, return_tensors="pt")
        batches.append({**inputs, "labels": torch.tensor(list(map(int, labels)))})
    return batches


def train(model, batches, **options):
    zs.finetune(model, DataLoader(batches, None, shuffle=True), autocast=AUTOCAST, **options)


@torch.no_grad()
def score(model, dense, test):
    """Accuracy, and agreement with the dense model, in percent."""
    got, wanted = (torch.cat([each(**x).logits.argmax(1) for x in test]) for each in (model, dense))
    labels = torch.cat([batch["labels"] for batch in test])
    return [100 * (got == each).float().mean().item() for each in (labels, wanted)]


@cache
def shared(path):
    return torch.load(path, DEVICE, weights_only=False)


def run(args, path, job):
    (case, seed), (dense, batches, test) = job, shared(path)
    pattern, amount, *words = case.split(",")
    torch.manual_seed(seed)
    model, schedule, budget, start = copy.deepcopy(dense), None, "budget" in words, time.monotonic()
    if pattern == "blocks":
        model.base_model.encoder.layer = model.base_model.encoder.layer[: int(amount)]
    elif "schedule" in words:
        schedule = zs.Schedule(pattern, float(amount), steps=len(batches) * args.epochs // 2, budget=budget)
    else:
        calibration = [{k: v[:64] for k, v in batch.items() if k != "labels"} for batch in batches[::4]]
        zs.prune(model, pattern, float(amount), budget=budget, calibration=calibration, refine=False)
    train(model, batches, teacher=dense, epochs=args.epochs, lr=args.lr, schedule=schedule)
    accuracy, agreement = score(model, dense, test)
    seconds = time.monotonic() - start
    print(
        f"{case}, seed {seed}: accuracy {accuracy:.2f}, agreement {agreement:.2f}, {seconds:.0f} s",
        flush=True,
    )
    return case, accuracy, agreement


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, help="in place of the default")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--sentences", type=int, help="fewer sentences, for a quick trial")
    parser.add_argument("--jobs", type=int, default=8, help="processes that share the GPU")
    args = parser.parse_args()

    # The workers start now, so that their imports overlap the training of the dense model.
    context, results = multiprocessing.get_context("spawn"), defaultdict(list)
    with context.Pool(args.jobs, torch.set_num_threads, [1]) as pool, tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        dense = AutoModelForSequenceClassification.from_pretrained(args.model).to(DEVICE).eval()
        batches, test = (
            [{k: v.to(DEVICE) for k, v in batch.items()} for batch in read_split(args, name)]
            for name in ("train-full", "dev")
        )
        train(dense, batches, epochs=3, lr=1e-4)
        print(f"dense: accuracy {(level := score(dense, dense, test)[0]):.2f}", flush=True)
        torch.save((dense, batches, test), path := Path(folder) / "shared.pt")
        jobs = [(case, seed) for case in args.cases for seed in range(args.seeds)]
        for case, *scores in pool.imap(partial(run, args, path), jobs):
            results[case].append(scores)

    print("\n| Case | Points lost | By seed | Agreement |\n|---|---|---|---|")
    for case, scores in results.items():
        lost, agreement = [level - accuracy for accuracy, _ in scores], fmean(each for _, each in scores)
        print(f"| {case} | {fmean(lost):.1f} | {', '.join(f'{x:.1f}' for x in lost)} | {agreement:.1f} |")


if __name__ == "__main__":
    main()
