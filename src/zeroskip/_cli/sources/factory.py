"""A model that the user's own function builds: `package.module:factory` or `file.py:factory`."""

import pkgutil
import sys
from pathlib import Path

from torch import nn

from zeroskip._cli.inputs import Arrays, Images, Inputs
from zeroskip._cli.sources.source import ModelRequest, Source, explained, image_source
from zeroskip._cli.sources.weights import load_weights
from zeroskip._errors import ZeroskipError
from zeroskip._io.paths import as_path
from zeroskip._io.saving import known_preprocessing
from zeroskip._model.layers import find_layers, leading_embedding

_USUAL_IMAGE = (224, 224)


def open_factory(request: ModelRequest) -> Source:
    module, _, function = request.name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = as_path(module).absolute().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with explained(f"build {request.name}", "It must be importable, take no arguments and return the model."):
        model = pkgutil.resolve_name(f"{module}:{function}")()
    if not isinstance(model, nn.Module):
        raise ZeroskipError(
            f"{request.name} returned a {type(model).__name__}. It must return a torch.nn.Module."
        )
    if request.weights is not None:
        load_weights(model, request.weights)
    if settings := (known_preprocessing(model) or {}).get("images"):
        return image_source(model.float(), settings, request)
    return Source(model.float(), guess_inputs(model, request))


def guess_inputs(model: nn.Module, request: ModelRequest) -> Inputs:
    layers = find_layers(model)
    if not layers:
        raise ZeroskipError(f"{request.name} has no layer, such as a Linear or a convolution, to speed up.")
    if (embedding := leading_embedding(model)) is not None:
        return Arrays(request.input_shape or (request.tokens,), embedding.num_embeddings)
    first = layers[0]
    channels = first.weight.shape[1] * (first.groups if first.is_conv else 1)
    usual = {"linear": (channels,), "gpt2_conv1d": (channels,), "conv2d": (channels, *_USUAL_IMAGE)}
    if (shape := request.input_shape or usual.get(first.kind)) is None:
        raise ZeroskipError(
            f"{request.name} starts with a {type(first.module).__name__} of {channels} input channels, which "
            "does not tell the size of a sample. Give that with --input-shape."
        )
    return Images(shape) if len(shape) == 3 and shape[0] in (1, 3) else Arrays(shape)
