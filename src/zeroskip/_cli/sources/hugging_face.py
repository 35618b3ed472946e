"""Models of transformers, from the hub or from a folder. Code that comes with a model is never run."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from zeroskip._cli.inputs import Arrays, Images, Inputs, Texts
from zeroskip._cli.sources.source import ModelRequest, Source, explained
from zeroskip._cli.sources.weights import mismatch
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._io.checkpoint import read_checkpoint

_OFFLINE = "Check the name; on a machine with no network, name a folder that holds the model."


def open_transformers(request: ModelRequest, location: str) -> Source:
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with explained(f"open {request.name}", _OFFLINE):
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        model = _load(transformers, config, request, location)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    return Source(model, _inputs(transformers, model, request, location))


def _load(transformers: Any, config: Any, request: ModelRequest, location: str) -> Any:
    name = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, name, None) or transformers.MODEL_MAPPING[type(config)]
    weights = request.weights
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and "sparsity_config" in quantization:
        # read_checkpoint unpacks it, so the compressed-tensors package is not needed.
        del config.quantization_config
        if request.downloads_weights:
            download = require("huggingface_hub").snapshot_download
            weights = Path(download(location, allow_patterns=["*.json", "*.safetensors"]))
    if weights is not None:
        return _with_weights(kind, config, request, weights)
    if request.random:
        return kind(config)
    return kind.from_pretrained(location, config=config, dtype=request.dtype)


def _with_weights(kind: Any, config: Any, request: ModelRequest, path: Path) -> nn.Module:
    """Through transformers, which knows the old names of tensors, the base model's prefix and the ties."""
    model, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=read_checkpoint(path),
        dtype=request.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    reshaped = [each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]]
    if found["missing_keys"] or reshaped:
        raise mismatch(path, found["missing_keys"], found["unexpected_keys"], reshaped)
    return model


def _inputs(transformers: Any, model: Any, request: ModelRequest, location: str) -> Inputs:
    config = model.config
    if model.main_input_name == "input_ids":
        longest = getattr(config, "max_position_embeddings", None)
        if longest and request.tokens > longest:
            raise ZeroskipError(f"{request.name} takes at most {longest} tokens. Lower --tokens.")
        return Texts(
            partial(_tokenizer, transformers, location),
            request.tokens,
            config.get_text_config().vocab_size,
            continuous=model.can_generate() and not config.is_encoder_decoder,
            has_decoder=config.is_encoder_decoder,
        )
    if model.main_input_name == "pixel_values":
        return _images(transformers, config, request, location)
    if request.input_shape is None:
        raise ZeroskipError(
            f"{request.name} takes {model.main_input_name}. Give their size with --input-shape."
        )
    return Arrays(request.input_shape)


def _tokenizer(transformers: Any, location: str) -> Any:
    with explained(f"open the tokenizer of {location}", "Save the tokenizer beside the model."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    # With no files to go by, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ZeroskipError(f"{location} has no tokenizer. Save one beside the model.")
    return tokenizer


def _images(transformers: Any, config: Any, request: ModelRequest, location: str) -> Images:
    settings: dict[str, Any] = {}
    with contextlib.suppress(OSError):  # Without the file, ImageNet's usual preprocessing serves.
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(location)
    size = getattr(config, "image_size", 224)
    shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    images = Images(request.input_shape or shape)
    return images._replace(
        mean=tuple(settings.get("image_mean") or images.mean),
        std=tuple(settings.get("image_std") or images.std),
        crop=settings.get("crop_pct") or (images.crop if settings.get("do_center_crop") else 1.0),
    )
