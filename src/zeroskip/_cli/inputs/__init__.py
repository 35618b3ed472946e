"""The kinds of input that models take: how to make up a batch, and how to read real samples."""

from zeroskip._cli.inputs.images import Images
from zeroskip._cli.inputs.samples import Arrays, Inputs, Samples
from zeroskip._cli.inputs.texts import UTF_8, Texts

__all__ = ["UTF_8", "Arrays", "Images", "Inputs", "Samples", "Texts"]
