"""Scales that follow their module from device to device, stay float32, and are no part of its state dict."""

import torch
from torch import Tensor, nn

from zeroskip._model.onnx_nodes import is_exporting


class KeptScales:
    """The module holds their bits in an int32 buffer, which `Module.to` does not cast."""

    def __init__(self, module: nn.Module, name: str, scales: Tensor) -> None:
        self.name = f"_zeroskip_{name}"
        with torch.inference_mode(False):
            bits = scales.detach().float().clone(memory_format=torch.contiguous_format).view(torch.int32)
            self.values = bits.to("cpu", copy=True).view(torch.float32)
            """On the CPU: for ONNX, which cannot view bits as floats, and for a module that is offloaded."""
        module.register_buffer(self.name, bits, persistent=False)

    def bits(self, module: nn.Module, device: torch.device) -> Tensor:
        bits = getattr(module, self.name)
        if bits.device == device and bits.dtype == torch.int32:
            return bits
        return self.values.view(torch.int32).to(device)

    def read(self, module: nn.Module, device: torch.device) -> Tensor:
        if torch.jit.is_tracing() or is_exporting():
            return self.values.to(device)
        return self.bits(module, device).view(torch.float32)

    def remove(self, module: nn.Module) -> None:
        delattr(module, self.name)
