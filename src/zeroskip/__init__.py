"""zeroskip turns the zeros in a PyTorch model into speed and memory.

The names in ``__all__`` are the whole public interface.
"""

from zeroskip._api import (
    accelerate,
    explain,
    inspect,
    load,
    prune,
    quantize,
    save,
    save_pretrained,
    shard,
    to_dense,
)
from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight, pack
from zeroskip._io.checkpoint import read_checkpoint
from zeroskip._io.matrix import read_matrix
from zeroskip._llm.registration import register_with_transformers as _register_with_transformers
from zeroskip._model.compare import compare
from zeroskip._ops import conv2d, linear
from zeroskip._optimize import optimize
from zeroskip._pruning import Schedule, finetune, hold_masks, mask

__version__ = "0.1.0"

__all__ = [
    "PackedWeight",
    "Schedule",
    "ZeroskipError",
    "accelerate",
    "compare",
    "conv2d",
    "explain",
    "finetune",
    "hold_masks",
    "inspect",
    "linear",
    "load",
    "mask",
    "optimize",
    "pack",
    "prune",
    "quantize",
    "read_checkpoint",
    "read_matrix",
    "save",
    "save_pretrained",
    "shard",
    "to_dense",
]

_register_with_transformers()
