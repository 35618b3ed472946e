"""The "tetris" family: direct convolution with unstructured weights, on the CUDA cores.

tiled    input tiles in shared memory, and the filters in a stride-packed form of its own
direct   few outputs, from the bitmask format in place
unpack   the whole weight as a matrix, for the dense family
"""

from zeroskip._formats import BitmaskWeight, StoredWeight
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.tetris.choice import UnstructuredFamily


class TetrisFamily(UnstructuredFamily):
    name = "tetris"

    def refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if isinstance(weight, BitmaskWeight) and len(weight.shape) == 2:
            return "it runs convolutions, and 'csr' runs linear layers"
        return super().refusal(problem, weight)

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type == "cuda" and isinstance(weight, BitmaskWeight) and len(weight.shape) != 2
