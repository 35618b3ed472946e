"""The quantizer through which `from_pretrained` opens a packed folder. Importing this module registers it.

transformers builds the model on the meta device, makes its caches and initialises a new task's head. It reads
no tensor: its loader would rename, convert and cast the parts of a packed weight, and check none of them.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._io.checkpoint_folder import MANIFEST_FILE
from zeroskip._llm.folder_loading import PackedFolder, note_folder
from zeroskip._llm.folder_saving import check_transformers
from zeroskip._llm.folder_tuning import accelerate_here, accelerate_on_arrival
from zeroskip._llm.registration import QUANT_METHOD
from zeroskip._model.batches import parse_device


@register_quantization_config(QUANT_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """It only marks the folder. The manifest says the rest."""

    def __init__(self, **_: Any) -> None:
        check_transformers()  # An older release could not even make the quantizer.
        self.quant_method = QUANT_METHOD


@register_quantizer(QUANT_METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # So transformers refuses to apply it to a dense checkpoint.
    is_trainable = False
    _folder: PackedFolder
    _device_map: dict[str, torch.device]

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called again once transformers has worked out a device_map such as "auto"."""
        if hasattr(self, "_folder"):
            self._take_over(device_map)

    def update_device_map(self, device_map: Any) -> Any:
        """A copy, for `_take_over`. With none at all, transformers would take meta for the device."""
        self._is_placed = device_map is not None
        return device_map if isinstance(device_map, str) else dict(device_map or {"": "cpu"})

    def preprocess_model(
        self, model: Any, dtype: Any = None, device_map: Any = None, checkpoint_files: Any = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ZeroskipError("a packed folder cannot be split over processes. Use a device_map.")
        manifest = next((x for x in checkpoint_files or () if Path(x).name == MANIFEST_FILE), None)
        if manifest is None:
            raise ZeroskipError(
                f"the config says that {model.name_or_path} is packed, but transformers found other weights: "
                f"{next(iter(checkpoint_files or ()), 'a state dict')}. Move those away, or to load them, "
                "remove the quantization_config."
            )
        with torch.device("cpu"):
            self._folder = folder = PackedFolder(Path(manifest), model)
        if isinstance(device_map, dict):
            self._take_over(device_map)
        if Path(model.name_or_path).is_dir():  # transformers leaves out a subfolder.
            note_folder(model, Path(manifest).parent)
        self._in_float32 = [each.replace("*", ".*") for each in model._get_dtype_plan(dtype)]
        # That file holds no tensor, and transformers allocates only what the state dict lists.
        checkpoint_files[:] = [manifest]
        model.state_dict = lambda: {name: slot.tensor for name, slot in folder.missing.items()}
        for name in folder.sources:
            model.get_parameter_or_buffer(name)._is_hf_initialized = True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._folder.bytes_per_element(param_name, param)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The result is a model like any other that zeroskip has accelerated, with no trace of this class."""
        del model.state_dict, model.hf_quantizer
        vars(model).pop("_weight_conversions", None)  # So that a dense checkpoint gets the usual names.
        for module in model.modules():
            if hasattr(config := getattr(module, "config", None), "quantization_config"):
                del config.quantization_config  # type: ignore[union-attr]
        self._folder.fill(self._place_of)
        if len(set(self._device_map.values())) > 1:
            self._dispatch(model)
        is_waiting = not self._is_placed and torch.cuda.is_available()
        (accelerate_on_arrival if is_waiting else accelerate_here)(model, self._folder.request)
        return model

    def _take_over(self, device_map: dict[str, Any]) -> None:
        """transformers is left one device, since it would spread the model before that has any weights."""
        self._device_map = {name: parse_device(each) for name, each in device_map.items() if each != "disk"}
        kinds = {each.type for each in self._device_map.values()}
        if "disk" in device_map.values() or ("cpu" in kinds and len(kinds) > 1):
            raise ZeroskipError(
                "the device_map offloads a part of the model to the CPU or the disk, which packed layers "
                "cannot follow. Give it more GPU memory, or pass device_map='cpu'."
            )
        device_map.clear()
        device_map[""] = next(iter(self._device_map.values()))

    def _place_of(self, name: str, outline: Tensor) -> tuple[torch.device, torch.dtype]:
        devices = self._device_map
        around = [prefix for prefix in devices if not prefix or f"{name}.".startswith(f"{prefix}.")]
        if not around:
            raise ZeroskipError(f"the device_map gives {name!r} no device.")
        is_wide = outline.is_floating_point() and any(re.search(each, name) for each in self._in_float32)
        return devices[max(around, key=len)], torch.float32 if is_wide else outline.dtype

    def _dispatch(self, model: Any) -> None:
        for module in model.modules():  # accelerate asks each for the names, and would unpack every weight.
            module.state_dict = partial(module.state_dict, keep_vars=True)
        require("accelerate").dispatch_model(
            model, self._device_map, skip_keys=model._skip_keys_device_placement
        )
        for module in model.modules():
            del module.state_dict
