"""The kinds of input that models take: how to make up a batch, and how to read real samples."""

from zeroskip._cli.inputs.images import Images
from zeroskip._cli.inputs.samples import Arrays, Inputs, Samples
from zeroskip._cli.inputs.texts import Texts

__all__ = ["Arrays", "Images", "Inputs", "Samples", "Texts"]
