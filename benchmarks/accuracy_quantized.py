"""What eight bits cost three trained models, on data that took no part in pruning or rounding them.

    python benchmarks/accuracy_quantized.py DATA resnet50 int8 int8,nearest fp8 --pattern 2:4
    python benchmarks/accuracy_quantized.py DATA wikitext int8 fp8 int8-weights

DATA is the folder of accuracy_resnet.py and accuracy_text.py. A case is a precision, and then "nearest" to
leave out the calibration data, or "head" to include lm_head. Each is compared with the same model, pruned
or not, in floating point.
"""

import argparse
import copy
import json
import time
from collections import Counter
from pathlib import Path

import accuracy_resnet
import accuracy_text
import torch

import zeroskip as zs


def resnet50(args):
    """Top-1 on the test photographs, and the agreement with the first model that is scored."""
    folder, first = args.data / "photos", []
    photos, _ = accuracy_resnet.load_photos(folder / "calibration", args.photos)
    test, labels = accuracy_resnet.load_photos(folder / "test")

    def score(model):
        logits = accuracy_resnet.logits(model, test, args.device)
        first[:] = first or [logits]
        return accuracy_resnet.scores(logits, first[0], labels)

    model = accuracy_resnet.load_model(None, args.device)
    return model, list(accuracy_resnet.batches(photos, args.device)), score


TASKS = {"resnet50": resnet50, "sst2": accuracy_text.sst2, "wikitext": accuracy_text.wikitext}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--pattern", help='prunes first, as in "2:4" or "shuffled:64,0.5"')
    parser.add_argument("--pruned", type=Path, help="a file that keeps the pruned weights for the next run")
    parser.add_argument("--photos", type=int, default=128, help="for calibration")
    parser.add_argument("--sentences", type=int, default=1024, help="of SST-2, for calibration")
    parser.add_argument("--windows", type=int, default=48, help="of WikiText-2, for calibration")
    parser.add_argument("--test-windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=256, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def prune(model, calibration, args):
    if args.pruned and args.pruned.exists():
        model.load_state_dict(torch.load(args.pruned))
        return
    pattern, *sparsity = args.pattern.split(",")
    zs.prune(model, pattern, *map(float, sparsity), calibration=calibration, refine=False)
    if args.pruned:
        torch.save(model.state_dict(), args.pruned)


@torch.no_grad()
def main():
    args = parse_arguments()
    floating, calibration, score = TASKS[args.task](args)
    floating.eval().to(args.device)
    if args.pattern:
        prune(floating, calibration, args)
    print(json.dumps({"case": "float", **score(floating)}), flush=True)
    for case in args.cases:
        model, (precision, *words) = copy.deepcopy(floating), case.split(",")
        start = time.perf_counter()
        data, include = None if "nearest" in words else calibration, ["lm_head"] * ("head" in words)
        report = zs.quantize(model, precision, calibration=data, include=include)
        seconds = round(time.perf_counter() - start)
        inputs = Counter(layer.input for layer in report.layers)
        print(json.dumps({"case": case, **score(model), "inputs": inputs, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
