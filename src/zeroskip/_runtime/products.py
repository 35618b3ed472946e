"""PyTorch's private matrix products of eight-bit operands."""

import torch

integer_product = torch._int_mm
"""int8 to int32. On a GPU it needs over 16 rows."""

scaled_product = torch._scaled_mm
"""fp8, times a scale for each operand, or for each row of the first and each column of the second."""
