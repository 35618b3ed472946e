"""A file that `save` wrote, as the model that it records."""

from pathlib import Path

from torch import nn

from zeroskip._cli.inputs import Inputs
from zeroskip._cli.sources.factory import guess_inputs
from zeroskip._cli.sources.hugging_face import transformers_source
from zeroskip._cli.sources.source import ModelRequest, Source, image_source
from zeroskip._cli.sources.weights import load_weights
from zeroskip._graph.record import make_plain
from zeroskip._io.container import open_container, was_saved_here
from zeroskip._io.libraries import library_of
from zeroskip._io.loading import load_model, why_no_architecture
from zeroskip._io.preprocessing import kept_by


def why_not_a_model(path: Path) -> str | None:
    """Of a file of weights. None if it records an architecture."""
    if not was_saved_here(path):
        return "holds weights but no architecture"
    with open_container(path) as container:
        reason = why_no_architecture(container)
    return reason and f"records no architecture, since {reason}"


def open_saved(
    request: ModelRequest, path: Path, model: nn.Module | None = None, inputs: Inputs | None = None
) -> Source:
    """Plain, and quantized as it was. `model` and `inputs` stand in for what the file does not record."""
    model, _ = load_model(path, model, None, None, make_plain)
    make_plain(model)
    described = kept_by(model)
    if request.weights is not None:
        load_weights(model, request.weights)
    if library_of(model) == "transformers":
        return transformers_source(model, request, described, None)
    if described and "images" in described:
        return image_source(model.float(), described["images"], request)
    return Source(model.float(), inputs or guess_inputs(model, request))
