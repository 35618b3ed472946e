"""Models of transformers, from the hub or from a folder. Code that comes with a model is never run."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zeroskip._cli.inputs import Arrays, Images, Texts
from zeroskip._cli.sources.source import ModelRequest, Source, explained, image_source
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require
from zeroskip._io.checkpoint import open_checkpoint
from zeroskip._io.fitting import keep_precision, mismatch, without_wrapper
from zeroskip._io.libraries.transformers_models import (
    image_settings,
    image_shape,
    model_class,
    open_tokenizer,
)
from zeroskip._io.preprocessing import describe, restore
from zeroskip._llm.registration import QUANT_METHOD

_OFFLINE = "Check the name; on a machine with no network, name a folder that holds the model."
# Published checkpoints lack or keep what only training uses, and the constants of old releases.
_UNUSED = re.compile(r"(num_batches_tracked|masked_spec_embed|masked_bias|token_type_ids|position_ids)$")
_PRETRAINING_HEAD = re.compile(r"\b(pooler|cls\.predictions|cls\.seq_relationship)\.")


def open_transformers(request: ModelRequest, location: str) -> Source:
    transformers = require("transformers")
    _quieten(transformers)
    with explained(f"open {request.name}", _OFFLINE):
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        model = _load(transformers, config, request, location)
        takes_images = model.main_input_name == "pixel_values"
        settings = image_settings(config, location, local_files_only=False) if takes_images else None
    return transformers_source(model, request, settings and describe(settings), location)


def _quieten(transformers: Any) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _load(transformers: Any, config: Any, request: ModelRequest, location: str) -> Any:
    name = next(iter(config.architectures or ()), "")
    kind = model_class(name) or transformers.MODEL_MAPPING[type(config)]
    weights = request.weights
    if (quantization := getattr(config, "quantization_config", None)) is not None:
        # The layers stay plain ones, so no quantization package is needed.
        del config.quantization_config
        if request.downloads_weights:
            if (method := quantization.get("quant_method")) not in (
                "compressed-tensors",
                "fp8",
                "fbgemm_fp8",
                QUANT_METHOD,
            ):
                raise ZeroskipError(f"{location} is quantized by {method}. Name the unquantized model.")
            download = require("huggingface_hub").snapshot_download
            weights = Path(download(location, allow_patterns=["*.json", "*.safetensors"]))
    if weights is None and request.random:
        return kind(config)
    # Through transformers, which knows the old names of tensors, the base model's prefix and the ties.
    load = partial(
        kind.from_pretrained,
        config=config,
        dtype=request.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if weights is None:
        model, found = load(location)
    else:
        with torch.device("meta"):
            outline = kind(config)
        checkpoint = open_checkpoint(weights)
        model, found = load(None, state_dict=without_wrapper(checkpoint.state, outline, weights))
    reshaped = [each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]]
    missing = [name for name in found["missing_keys"] if not _UNUSED.search(name)]
    left_over = [
        x for x in found["unexpected_keys"] if not _UNUSED.search(x) and not _PRETRAINING_HEAD.search(x)
    ]
    if missing or left_over or reshaped:
        raise mismatch(weights or location, missing, left_over, reshaped)
    if weights is not None:
        keep_precision(model, checkpoint)
    return model


def transformers_source(model: Any, request: ModelRequest, described: Any, location: str | None) -> Source:
    """`described` is the preprocessing as a file keeps it. A tokenizer may instead lie at `location`."""
    _quieten(require("transformers"))
    config = model.config
    if hasattr(config, "use_cache"):
        config.use_cache = False
    if model.main_input_name == "input_ids":
        longest = getattr(config, "max_position_embeddings", None)
        if longest and request.tokens > longest:
            raise ZeroskipError(f"{request.name} takes at most {longest} tokens. Lower --tokens.")
        text, continuous = config.get_text_config(), model.can_generate() and not config.is_encoder_decoder
        padding = None if continuous else _padding(text)
        texts = Texts(
            partial(_tokenizer, request.name, described, location, padding),
            request.tokens,
            text.vocab_size,
            continuous,
            config.is_encoder_decoder,
            request.encoding,
        )
        return Source(model, texts)
    if described and "images" in described:
        return image_source(model, described["images"], request)
    if model.main_input_name == "pixel_values":  # With nothing to go by, ImageNet's mean and std serve.
        return Source(model, Images(request.input_shape or image_shape(config), crop=1.0))
    if request.input_shape is None:
        raise ZeroskipError(
            f"{request.name} takes {model.main_input_name}. Give their size with --input-shape."
        )
    return Source(model, Arrays(request.input_shape))


def _padding(config: Any) -> int:
    """GPT-2 and Llama have no such token, and their classifiers need one to find where each line ends."""
    if getattr(config, "pad_token_id", None) is None or config.pad_token_id < 0:
        end = getattr(config, "eos_token_id", None) or 0
        config.pad_token_id = min(end[0] if isinstance(end, list) else end, config.vocab_size - 1)
    return config.pad_token_id


def _tokenizer(name: str, described: Any, location: str | None, padding: int | None) -> Any:
    tokenizer = location or restore(described)
    if tokenizer is None or isinstance(tokenizer, dict):
        raise ZeroskipError(f"{name} has no tokenizer. Save it with zs.save(..., preprocessing=tokenizer).")
    if isinstance(tokenizer, str):
        # A name that a file gives is never fetched.
        remedy = "Save the tokenizer beside the model." if location else "Download it first."
        with explained(f"open the tokenizer of {tokenizer:.200}", remedy):
            tokenizer = open_tokenizer(tokenizer, local_files_only=location is None)
    if padding is not None and padding < len(tokenizer):
        tokenizer.pad_token_id = padding
    elif padding is not None and tokenizer.pad_token is None:
        tokenizer.pad_token_id = 0
    return tokenizer
