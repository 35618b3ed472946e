"""zeroskip turns the zeros in a PyTorch model into speed and memory.

The names in ``__all__`` are the whole public interface.
"""

from zeroskip._compare import compare
from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight, pack
from zeroskip._ops import conv2d, linear
from zeroskip._pruning import mask

__version__ = "0.1.0"

__all__ = [
    "PackedWeight",
    "ZeroskipError",
    "compare",
    "conv2d",
    "linear",
    "mask",
    "pack",
]
