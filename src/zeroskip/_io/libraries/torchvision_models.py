"""Models of torchvision. None knows its name, so that is found from its class and its size."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from zeroskip._extras import require
from zeroskip._io.libraries.arguments import check_plain, refused
from zeroskip._io.preprocessing import fitted_to, of_torchvision
from zeroskip._model.layers import find_layers

_ARGUMENTS = ("image_size", "aux_loss")
_MOST_CANDIDATES = 4
_IMAGENET_CLASSES = 1000


def candidates(model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The models that are defined beside its class, those nearest in size first."""
    models, size = require("torchvision.models"), sum(each.numel() for each in model.parameters())
    if type(model).__module__.count(".") == 2 and (layers := find_layers(model)):
        classes, features = layers[-1].weight.shape[:2]
        size += (_IMAGENET_CLASSES - classes) * (features + 1)
    names = [
        x for x in models.list_models() if models.get_model_builder(x).__module__ == type(model).__module__
    ]
    names.sort(key=lambda name: abs(models.get_model_weights(name).DEFAULT.meta["num_params"] - size))
    arguments = {"image_size": model.image_size} if hasattr(model, "image_size") else {}
    if getattr(model, "aux_classifier", None) is not None:
        arguments["aux_loss"] = True
    return ((name, arguments) for name in names[:_MOST_CANDIDATES])


def build(name: str, arguments: dict[str, Any]) -> nn.Module:
    models = require("torchvision.models")
    builder = models.get_model_builder(name) if name in models.list_models() else None
    if builder is None or not builder.__module__.startswith("torchvision."):
        raise refused("name", name, "is not a model of this torchvision")
    check_plain(arguments, _ARGUMENTS)
    # A detector would download its backbone's weights by default.
    return builder(**arguments, **{x: None for x in inspect.signature(builder).parameters if "weights" in x})


def preprocessing(model: nn.Module, name: str) -> Any:
    """That of the default weights, for a classifier of images."""
    settings = of_torchvision(require("torchvision.models").get_model_weights(name).DEFAULT.transforms())
    return settings and fitted_to(model, settings, getattr(model, "image_size", None))
