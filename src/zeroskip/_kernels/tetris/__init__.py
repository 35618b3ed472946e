"""The "tetris" family: direct convolution with unstructured weights, by the kernels in `unstructured`."""

from zeroskip._formats import BitmaskWeight, StoredWeight
from zeroskip._kernels.problem import Problem
from zeroskip._kernels.unstructured.family import UnstructuredFamily


class TetrisFamily(UnstructuredFamily):
    name = "tetris"

    def own_refusal(self, problem: Problem, weight: StoredWeight) -> str | None:
        if isinstance(weight, BitmaskWeight) and len(weight.shape) == 2:
            return "it runs convolutions, and 'csr' runs linear layers"
        return super().own_refusal(problem, weight)

    def is_meant_for(self, weight: StoredWeight) -> bool:
        return weight.device.type == "cuda" and isinstance(weight, BitmaskWeight) and len(weight.shape) != 2
