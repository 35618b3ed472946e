"""One sparse product in Numba and in C, on one thread: why the CPU kernels are written in C.

pip install numba
python benchmarks/cpu_numba.py
"""

import ctypes
import tempfile
from functools import partial
from pathlib import Path

import numba
import numpy as np
import scipy.sparse
import torch
from cpu_layers import microseconds

import zeroskip as zs
from zeroskip._runtime import native
from zeroskip._runtime.timer import clock

TILE = 64
IN_C = """
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
#define EACH _Pragma("GCC unroll 16") for (int t = 0; t < 64 / LANES; t++)
void product(int* starts, int* columns, float* values, float* x, float* y, long rows, long positions) {
  for (long at = 0; at < positions; at += 64)
    for (long row = 0; row < rows; row++) {
      vec sums[64 / LANES] = {0};
      for (int i = starts[row]; i < starts[row + 1]; i++)
        EACH sums[t] += values[i] * ((vec*)(x + columns[i] * positions + at))[t];
      EACH((vec*)(y + row * positions + at))[t] = sums[t];
    }
}
"""


@numba.njit(fastmath=True)
def same_loop(starts, columns, values, x, y):
    sums = np.empty(TILE, np.float32)
    for at in range(0, x.shape[1], TILE):
        for row in range(len(y)):
            sums[:] = 0
            for i in range(starts[row], starts[row + 1]):
                inputs, value = x[columns[i], at:], values[i]
                for t in range(TILE):
                    sums[t] += value * inputs[t]
            outputs = y[row, at:]
            for t in range(TILE):
                outputs[t] = sums[t]


@numba.njit(fastmath=True)
def four_at_a_time(starts, columns, values, x, y):
    """Numba keeps the sums in memory, so this touches them a quarter as often."""
    for row in range(len(y)):
        sums, i, end = y[row], starts[row], starts[row + 1]
        sums[:] = 0
        while i + 4 <= end:
            a, b, c, d = x[columns[i]], x[columns[i + 1]], x[columns[i + 2]], x[columns[i + 3]]
            p, q, r, s = values[i], values[i + 1], values[i + 2], values[i + 3]
            for t in range(len(sums)):
                sums[t] += p * a[t] + q * b[t] + r * c[t] + s * d[t]
            i += 4
        for rest in range(i, end):
            a, p = x[columns[rest]], values[rest]
            for t in range(len(sums)):
                sums[t] += p * a[t]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "product.c"
        source.write_text(IN_C)
        in_c = native.load(source, native.instruction_set()).product
    for rows, channels, positions in ((128, 512, 832), (256, 1024, 192), (512, 2048, 64)):
        weight = torch.randn(rows, channels) * (torch.rand(rows, channels) < 0.1)
        x, y = torch.randn(channels, positions), torch.empty(rows, positions)
        matrix = scipy.sparse.csr_matrix(weight.numpy())
        arrays = (matrix.indptr, matrix.indices, matrix.data, x.numpy(), y.numpy())
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        calls = {
            "C": partial(in_c, *pointers, ctypes.c_long(rows), ctypes.c_long(positions)),
            "Numba, same loop": partial(same_loop, *arrays),
            "Numba, by fours": partial(four_at_a_time, *arrays),
        }
        for name, call in calls.items():
            y.zero_()
            if (seconds := clock(call, x.device) / 1e6) > 0.1:
                print(f"{name} compiled in {seconds:.1f} s")
            torch.testing.assert_close(y, weight @ x, rtol=1e-4, atol=1e-3)
        calls["zeroskip"] = partial(zs.linear, x.t(), zs.pack(weight), kernel="cpu")
        times = zip(calls, microseconds(calls.values()), strict=True)
        print(f"{rows} x {channels} x {positions}:", "; ".join(f"{name} {us:.0f} us" for name, us in times))


if __name__ == "__main__":
    main()
