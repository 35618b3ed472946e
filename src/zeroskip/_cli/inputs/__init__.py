"""The kinds of input that models take: how to make up a batch, and how to read real samples.

`read` holds a few unlabelled samples. `open` reads data of any size lazily, with its labels; commands call it
through `_cli.data.open_data`, which matches those to the model's classes.
"""

from zeroskip._cli.inputs.dataset import Dataset, Reading
from zeroskip._cli.inputs.images import Images
from zeroskip._cli.inputs.samples import Arrays, Inputs, Samples
from zeroskip._cli.inputs.texts import Texts

__all__ = ["Arrays", "Dataset", "Images", "Inputs", "Reading", "Samples", "Texts"]
