"""Writes a model, pruned, quantized or accelerated, as one file. docs/file-format.md describes it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zeroskip._errors import ZeroskipError
from zeroskip._formats import PackedWeight, QuantizedWeight, StoredWeight, in_form
from zeroskip._formats.counting import count_nonzero
from zeroskip._formats.packing import in_other_form
from zeroskip._formats.parameters import packed_weight
from zeroskip._formats.quantized import SCALES, Scheme
from zeroskip._io import preprocessing
from zeroskip._io.architecture import describe_layers, tensor_slots
from zeroskip._io.container import TOKENIZER_KEY, shortcut_key, write_container
from zeroskip._io.libraries import Architecture, find_architecture, usual_preprocessing
from zeroskip._io.request import Request, dtype_name
from zeroskip._model.copies import without_device_map, without_live_masks
from zeroskip._model.layers import Layer, find_layers
from zeroskip._model.quantized import quantization_of
from zeroskip._model.rounding import Quantization
from zeroskip._model.shortcuts import shortcuts_of
from zeroskip._progress import track


def save_model(
    model: nn.Module, path: Path, request: Request | None, given_preprocessing: Any = None
) -> None:
    prepared = None if given_preprocessing is None else preprocessing.describe(given_preprocessing)
    manifest, stream = contents_of(model, request)
    tensors = {key: tensor.cpu() for key, tensor in stream}
    architecture = manifest.get("architecture", manifest.get("no_architecture"))
    prepared = prepared or known_preprocessing(model, architecture)
    if prepared and "tokenizer" in prepared:
        tensors[TOKENIZER_KEY] = torch.frombuffer(
            bytearray(prepared["tokenizer"].encode()), dtype=torch.uint8
        )
        prepared = prepared | {"tokenizer": TOKENIZER_KEY}
    write_container(path, manifest | {"preprocessing": prepared}, tensors)


def contents_of(
    model: nn.Module, request: Request | None
) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    """The manifest, and the tensors by their keys. Each is packed and listed when it is asked for."""
    model = without_live_masks(without_device_map(model))
    _check_state_is_tensors(model)
    for name, slot in tensor_slots(model).items():
        _check_savable(name, slot.tensor)
    architecture, shortcuts = find_architecture(model), shortcuts_of(model)
    entries: dict[str, dict[str, Any]] = {}
    manifest = {
        "model": type(model).__name__,
        "no_architecture" if isinstance(architecture, str) else "architecture": architecture,
        "preprocessing": None,
        "layers": describe_layers(model),
        "tensors": entries,
        "shortcuts": [{"module": x.path, "side": x.side, "precision": x.precision} for x in shortcuts],
        "acceleration": request and request._asdict(),
    }
    scales = [(shortcut_key(each.path, each.side), each.scales) for each in shortcuts]
    return manifest, chain(_tensors_of(model, entries), scales)


def _tensors_of(model: nn.Module, entries: dict[str, dict[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    layers = {id(layer.parameter): layer for layer in find_layers(model)}
    first_names: dict[int, str] = {}
    slots = tensor_slots(model)
    holders = Counter(id(slot.tensor) for slot in set(slots.values()))
    unsaved = {(layer.module, layer.attribute): layer for layer in find_layers(model)}
    for name, slot in track(slots.items(), "Saving"):
        entry = entries[name] = {"role": slot.role}
        tensors: dict[str, Tensor] = {}
        own = unsaved.pop(slot[:2], None)
        if quantization := own and _quantization(own):
            scheme = Scheme(quantization.precision, quantization.is_static, dtype_name(slot.tensor.dtype))
            entry["scheme"] = scheme._asdict()
            tensors |= {f"{name}:{part}": getattr(quantization, part) for part in SCALES}
        if (first := first_names.setdefault(id(slot.tensor), name)) != name:
            entry["same_as"] = first
            yield from tensors.items()
            continue
        layer, packed = own if quantization else layers.get(id(slot.tensor)), None
        if layer and not quantization:
            packed = _packed(layer)
        # Whatever is tied to a quantized weight reads its values as they are, and not rounded.
        elif layer and quantization and holders[id(slot.tensor)] == 1:
            packed = _in_eight_bits(layer, quantization)
        if layer is None or packed is None:
            tensors[name] = slot.tensor.to_dense()
        else:
            entry["packed"] = {
                "format": packed.format,
                "pattern": str(packed.pattern),
                "shape": list(packed.shape),
                "parts": list(packed.parts),
                "transposed": layer.is_transposed,
                "groups": layer.groups,
                "module_shape": list(slot.tensor.shape),
            }
            if isinstance(packed, QuantizedWeight):
                entry["scheme"] = packed.scheme._asdict()
            tensors |= {f"{name}:{part}": tensor for part, tensor in packed.parts.items()}
        yield from tensors.items()


def known_preprocessing(
    model: nn.Module, architecture: Architecture | str | None = None
) -> dict[str, Any] | None:
    """That of the file which the model came from, or else its library's, where a file can hold that."""
    if (kept := preprocessing.kept_by(model)) is not None:
        return kept
    with suppress(Exception):  # The model is saved whatever its library raises.
        return preprocessing.describe(usual_preprocessing(model, architecture))
    return None


def _check_savable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ZeroskipError(f"{name!r} is on the meta device and has no values to save. Load it first.")
    is_plain = type(tensor.data) in (Tensor, PackedWeight) and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized:
        raise ZeroskipError(f"{name!r} is not an ordinary tensor, so it cannot be saved. Convert it first.")


def _quantization(layer: Layer) -> Quantization | None:
    if (packed := packed_weight(layer)) is not None and isinstance(packed.stored, QuantizedWeight):
        return packed.stored.quantization
    return quantization_of(layer)


def _in_eight_bits(layer: Layer, quantization: Quantization) -> StoredWeight:
    if (packed := packed_weight(layer)) is not None:
        return packed.stored if packed.stored.is_sparse else in_other_form(packed.stored, "sparse")
    try:
        return in_form(layer.weight, "sparse", quantization)
    except ZeroskipError as error:
        raise ZeroskipError(f"cannot save layer {layer.name!r}: {error}") from None


def _packed(layer: Layer) -> StoredWeight | None:
    """The layer's parameter without its zeros, or None if it is to be stored as it is."""
    tensor = layer.parameter
    if tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.numel():
        return None
    weight = layer.reshape.to_weight(tensor.detach())
    if (
        isinstance(weight, PackedWeight)
        and weight.stored.is_sparse
        and not (weight.is_transposed or weight.precision)
    ):
        return weight.stored
    weight = weight.to_dense()
    if weight.element_size() < 2 or count_nonzero(weight) == weight.numel():
        return None
    packed = in_form(weight, "sparse")
    return packed if packed.is_sparse else None


def _check_state_is_tensors(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        state: dict[str, Any] = {}
        module._save_to_state_dict(state, "", keep_vars=True)
        if extra := {key for key in state if key not in module._parameters and key not in module._buffers}:
            raise ZeroskipError(
                f"module {prefix!r} keeps {min(extra)!r} outside its parameters and buffers, where a "
                "file cannot hold it. Register it as a buffer, or use torch.save."
            )
