"""Microseconds of a Linear on a few tokens on a CPU, with the weight in memory and not in a cache.

python benchmarks/cpu_tokens.py [--threads N] [--shape OUT IN] [--tokens 1 4 16]
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.nn.functional as F

import zeroskip as zs
from zeroskip._ops.plain_linear import plain_linear

PACKED = [("2:4", None), *((p, q) for q in ("int8-weights", "int8") for p in ("dense", "2:4"))]


def microseconds(function, x, weights):
    """The lower quartile of single calls, which other work on the machine disturbs less than a sum."""
    times, clock = [], time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    for weight in weights * 4:
        start = clock()
        function(x, weight)
        times.append(clock() - start)
    return round(1e6 * statistics.quantiles(times[len(weights) :])[0])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--shape", type=int, nargs=2, default=(3072, 576))
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 4, 16))
    parser.add_argument("--megabytes", type=int, default=100, help="of weights that take turns")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dense = torch.randn(args.shape)
    weights = {"dense": dense, "2:4": dense * zs.mask(dense, "2:4")}
    cases = {"PyTorch": (F.linear, dense.clone), "plain float32": (plain_linear, dense.clone)}
    for pattern, precision in PACKED:
        pack = partial(zs.pack, weights[pattern], pattern, precision=precision)
        cases[f"{pattern} {precision or 'float32'}"] = F.linear, pack
    for name, (function, make) in cases.items():
        size = getattr(weight := make(), "stored", weight).nbytes
        copies = [make() for _ in range(1 + args.megabytes * 10**6 // size)]
        print(name, {n: microseconds(function, torch.randn(n, args.shape[1]), copies) for n in args.tokens})


if __name__ == "__main__":
    main()
