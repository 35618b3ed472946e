"""Packed weights. These formats are portable: files hold them, and kernels read them or derive their own."""

from zeroskip._formats.base import StoredWeight
from zeroskip._formats.bitmask import BitmaskWeight
from zeroskip._formats.dense import DenseWeight
from zeroskip._formats.packing import FORMATS, Form, from_parts, in_form, store
from zeroskip._formats.quantized import QuantizedWeight
from zeroskip._formats.tensor import PackedWeight, pack
from zeroskip._formats.two_four import TwoFourWeight
from zeroskip._formats.vector import VectorWeight

__all__ = [
    "FORMATS",
    "BitmaskWeight",
    "DenseWeight",
    "Form",
    "PackedWeight",
    "QuantizedWeight",
    "StoredWeight",
    "TwoFourWeight",
    "VectorWeight",
    "from_parts",
    "in_form",
    "pack",
    "store",
]
