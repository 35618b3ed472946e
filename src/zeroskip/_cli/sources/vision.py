"""Models of timm and torchvision, with the preprocessing that each was trained with."""

from collections.abc import Callable
from functools import partial

from torch import nn

from zeroskip._cli.inputs import Images
from zeroskip._cli.sources.source import ModelRequest, Source, explained
from zeroskip._cli.sources.weights import classifier_with_weights
from zeroskip._errors import ZeroskipError
from zeroskip._extras import require

_OFFLINE = "Check the name; on a machine with no network, pass --weights FILE."


def open_timm(request: ModelRequest, name: str) -> Source:
    timm = require("timm")
    with explained(f"open {request.name}", _OFFLINE):
        model = _with_weights(request, partial(timm.create_model, name, pretrained=request.downloads_weights))
        settings = timm.data.resolve_model_data_config(model)
    images = Images(
        request.input_shape or tuple(settings["input_size"]),
        tuple(settings["mean"]),
        tuple(settings["std"]),
        settings["crop_pct"],
        settings["interpolation"] == "bicubic",
    )
    return Source(model, images)


def torchvision_names() -> list[str]:
    """Of its classifiers."""
    models = require("torchvision.models")
    return models.list_models(models)


def open_torchvision(request: ModelRequest, name: str) -> Source:
    models = require("torchvision.models")
    if name not in torchvision_names():
        raise ZeroskipError(
            f"torchvision has no classifier called {name!r}. See torchvision.models.list_models()."
        )
    published = models.get_model_weights(name).DEFAULT
    with explained(f"open {request.name}", _OFFLINE):
        build = partial(models.get_model, name, weights=published if request.downloads_weights else None)
        model = _with_weights(request, build)
    settings = published.transforms()
    size = settings.crop_size[0]
    images = Images(
        request.input_shape or (3, size, size),
        tuple(settings.mean),
        tuple(settings.std),
        size / settings.resize_size[0],
        settings.interpolation.value == "bicubic",
    )
    return Source(model, images)


def _with_weights(request: ModelRequest, build: Callable[..., nn.Module]) -> nn.Module:
    return build() if request.weights is None else classifier_with_weights(build, request.weights)
