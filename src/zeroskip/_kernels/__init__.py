"""The kernel families. A new one is a folder here and a line below. None imports another."""

from zeroskip._kernels.cpu import CpuFamily
from zeroskip._kernels.cpu.onednn import OnednnFamily
from zeroskip._kernels.csr import CsrFamily
from zeroskip._kernels.cusparselt import CusparseltFamily
from zeroskip._kernels.dense import DenseFamily
from zeroskip._kernels.dense8 import Dense8Family
from zeroskip._kernels.depthwise import DepthwiseFamily
from zeroskip._kernels.ecr import EcrFamily
from zeroskip._kernels.problem import Family
from zeroskip._kernels.scnn import ScnnFamily
from zeroskip._kernels.split import SplitFamily
from zeroskip._kernels.stem import StemFamily
from zeroskip._kernels.tetris import TetrisFamily
from zeroskip._kernels.two_four import TwoFourFamily
from zeroskip._kernels.vector import VectorFamily

_CSR, _TETRIS = CsrFamily(), TetrisFamily()

# With no measurement to go by, the first that can serve a layer runs it.
_IN_ORDER: list[Family] = [
    VectorFamily("vector", lengths=(16, 32, 64, 128)),
    VectorFamily("clasp", lengths=(2, 4, 8)),
    TwoFourFamily(),
    CusparseltFamily(),
    SplitFamily(_CSR, _TETRIS),
    _CSR,
    _TETRIS,
    CpuFamily(),
    Dense8Family(),
    OnednnFamily(),
    DenseFamily(),
    StemFamily(),
    DepthwiseFamily(),
    EcrFamily(),
    ScnnFamily(),
]

FAMILIES = {family.name: family for family in _IN_ORDER}

DENSE = DenseFamily.name
"""The family that runs every layer, with PyTorch's own product."""
