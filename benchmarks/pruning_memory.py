"""The memory and the time that pruning takes, on blocks of Llama-3-8B with random weights.

    python benchmarks/pruning_memory.py --blocks 2 2:4 fp8
    python benchmarks/pruning_memory.py --blocks 32 --samples 0 --on-gpu 2:4 fp8

A step is a pattern for zs.prune, with its sparsity after a comma, or a precision for zs.quantize.
"""

import argparse
import json
import resource
import time

import torch

import zeroskip as zs
from zeroskip._bench.networks import llama_3


def run_step(model, step, calibration, args):
    name, _, sparsity = step.partition(",")
    options = {"calibration": calibration, "device": "cuda"}
    if name in ("int8", "fp8", "int8-weights"):
        return zs.quantize(model, name, **options)
    share = float(sparsity) if sparsity else None
    return zs.prune(model, name, share, time_limit=args.time_limit, **options)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="+")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=128, help="0 for no calibration")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sample")
    parser.add_argument("--batch", type=int, default=128, help="samples in a batch")
    parser.add_argument("--time-limit", type=float, default=10.0, help="of each layer's search")
    parser.add_argument("--on-gpu", action="store_true", help="the model lies there, and not on the CPU")
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = llama_3(torch.bfloat16, args.blocks)
    model.to("cuda" if args.on_gpu else "cpu")
    tokens = torch.randint(model.config.vocab_size, (args.samples, args.length))
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens.split(args.batch)]
    for step in args.steps:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        report = run_step(model, step, batches if args.samples else None, args)
        torch.cuda.synchronize()
        sizes = {
            "GPU before": before,
            "GPU allocated": torch.cuda.max_memory_allocated(),
            "GPU reserved": torch.cuda.max_memory_reserved(),
            "GPU after": torch.cuda.memory_allocated(),
            "host": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        }
        figures = {"step": step, "seconds": round(time.perf_counter() - start, 1)}
        figures |= {f"{name}, GB": round(size / 1e9, 1) for name, size in sizes.items()}
        print(json.dumps(figures | {"notes": report.notes}), flush=True)


if __name__ == "__main__":
    main()
