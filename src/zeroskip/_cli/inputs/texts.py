"""Token ids from a text file."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroskip._cli.inputs.samples import Samples, shuffled
from zeroskip._errors import ZeroskipError

_MOST_CHARACTERS = 2**24
# More than any tokenizer needs, so that enough text is tokenized and not the whole file.
_CHARACTERS_A_TOKEN = 12


class Texts(NamedTuple):
    tokenizer: Callable[[], Any]
    tokens: int
    vocabulary: int
    continuous: bool
    """Whether the text is cut into equal passages, as for a language model. If not, a line is a sample."""
    has_decoder: bool
    encoding: str | None = None

    def random(self, batch: int) -> dict[str, Tensor]:
        return self._arguments({"input_ids": torch.randint(self.vocabulary, (batch, self.tokens))})

    def read(self, path: Path, most: int) -> Samples:
        text = _read_text(path, self.encoding)
        encoded = self._passages(text, most) if self.continuous else self._lines(text, most)
        if (encoded["input_ids"] >= self.vocabulary).any():
            raise ZeroskipError(
                f"the tokenizer gives ids past the model's {self.vocabulary:,}. Save the right one."
            )
        return Samples(self._arguments(encoded), "passages" if self.continuous else "lines")

    def _passages(self, text: str, most: int) -> dict[str, Tensor]:
        start = text[: most * self.tokens * _CHARACTERS_A_TOKEN]
        ids = torch.tensor(self.tokenizer()(start)["input_ids"], dtype=torch.int64)
        count = len(ids) // self.tokens
        passages = ids[: count * self.tokens].view(count, self.tokens)
        return {"input_ids": passages[shuffled(range(count))[:most]]}

    def _lines(self, text: str, most: int) -> dict[str, Tensor]:
        lines = shuffled([line.strip() for line in text.split("\n") if line.strip()])[:most]
        encoded = self.tokenizer()(
            lines, padding="max_length", truncation=True, max_length=self.tokens, return_tensors="pt"
        )
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _arguments(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**encoded, "decoder_input_ids": encoded["input_ids"]} if self.has_decoder else encoded


def _read_text(path: Path, encoding: str | None) -> str:
    if path.is_dir():
        raise ZeroskipError(f"{path} is a folder, and this model takes text. Name a text file.")
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
    try:
        with path.open("rb") as file:
            # Three bytes hold a byte-order mark. With more, binary data could be taken for UTF-16.
            encoding = encoding or json.detect_encoding(file.peek()[:3])
            with io.TextIOWrapper(file, encoding) as decoded:
                text = decoded.read(_MOST_CHARACTERS)
    except (UnicodeError, LookupError) as error:
        raise ZeroskipError(f"cannot decode {path}: {error}. {remedy}") from error
    if "\0" in text or not text.strip():
        raise ZeroskipError(f"{path} is empty or is not text. {remedy}")
    return text
