"""The "tetris" family: direct convolution with unstructured weights, by the kernels in `unstructured`."""

from zeroskip._kernels.unstructured.family import UnstructuredFamily


class TetrisFamily(UnstructuredFamily):
    name = "tetris"
    is_linear = False
