"""Takes a saved model apart, and writes it again."""

import hashlib
import json

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from zeroskip._io import container


def manifest_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["zeroskip.manifest"])


def rewrite(path, tensors, manifest, version="1"):
    """With checksums that match, as another program could write it."""
    manifest = manifest | {"contents": {key: container._summary(tensor) for key, tensor in tensors.items()}}
    text = json.dumps(manifest)
    digest = hashlib.sha256(text.encode()).hexdigest()
    save_file(
        tensors, path, {"zeroskip.version": version, "zeroskip.manifest": text, "zeroskip.sha256": digest}
    )


def contents(path):
    return {key: tensor.clone() for key, tensor in load_file(path).items()}, manifest_of(path)


def places_in(value):
    for key in (
        list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places_in(value[key])
