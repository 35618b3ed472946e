"""Token ids from a text file or a table."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zeroskip._cli.inputs.dataset import Dataset, Reading, Spool
from zeroskip._cli.inputs.decoding import MOST_CHARACTERS, read_lines
from zeroskip._cli.inputs.samples import Samples, shuffled
from zeroskip._cli.inputs.tables import Row, read_rows
from zeroskip._errors import ZeroskipError
from zeroskip._progress import track

_MOST_LABELS = 100_000
_BLOCK_CHARACTERS = 2**18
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
        text = "".join(_start(read_lines(path, self.encoding)))[:MOST_CHARACTERS]
        if self.continuous:
            return Samples(self._checked({"input_ids": self._passages(text, most)}), "passages")
        lines = shuffled([[line.strip()] for line in text.split("\n") if line.strip()])[:most]
        return Samples(self._encode(self.tokenizer(), lines), "lines")

    def open(self, path: Path, reading: Reading) -> Dataset:
        rows, lines = read_rows(path, self.encoding, reading), read_lines(path, self.encoding)
        if self.continuous:
            lines = lines if rows is None else ("\n".join(row.texts) + "\n" for row in rows)
            spool = Spool(self._cut(lines if reading.for_training else _start(lines)))
            data = Dataset(spool.count, spool.get, lambda ids: {"input_ids": torch.tensor(ids)}, "passages")
        else:
            plain = (Row(at, [line.strip()], "") for at, line in enumerate(lines, 1) if line.strip())
            data = self._labelled(path, rows or plain, reading.for_training)
        if not data.count:
            raise ZeroskipError(
                f"{path} holds no {data.noun}{f' of {self.tokens} tokens' * self.continuous}."
            )
        return data

    def _labelled(self, path: Path, rows: Iterator[Row], for_training: bool) -> Dataset:
        names, labels, empty, unlabelled = dict[str, int](), array("q"), array("q"), array("q")

        def texts() -> Iterator[list[str]]:
            for row in rows:
                if not any(row.texts):
                    empty.append(row.line)
                    continue
                if not row.label:
                    unlabelled.append(row.line)
                labels.append(names.setdefault(row.label, len(names)))
                if len(names) > _MOST_LABELS:
                    raise ZeroskipError(f"{path} has over {_MOST_LABELS:,} labels. Check --label-column.")
                yield row.texts

        spool = Spool(track(texts(), "Reading rows"))
        notes = [f"Skipped {len(empty):,} rows with no text, such as line {x} of {path}." for x in empty[:1]]
        # Only the accelerated model needs one shape, and training is several times faster with less padding.
        encode = partial(self._encode, self.tokenizer(), padding="longest" if for_training else "max_length")
        data = Dataset(spool.count, spool.get, encode, "rows", notes)
        if set(names) <= {"", "-1"}:  # How GLUE's test sets say that there are none.
            return data
        if unlabelled:
            raise ZeroskipError(
                f"{path}, line {unlabelled[0]} has no label. Label or remove such rows "
                f"({len(unlabelled):,} in all), or pass --no-labels."
            )
        return replace(data, labels=np.array(labels), names=list(names))

    def _cut(self, lines: Iterator[str]) -> Iterator[list[int]]:
        """Passages of the text, which is tokenized a block at a time."""
        tokenizer, ids = self.tokenizer(), list[int]()
        for block in track(iter(lambda: "".join(_start(lines, _BLOCK_CHARACTERS)), ""), "Tokenizing"):
            ids += tokenizer(block)["input_ids"]
            self._checked({"input_ids": torch.tensor(ids)})
            end = len(ids) - len(ids) % self.tokens
            yield from (ids[start : start + self.tokens] for start in range(0, end, self.tokens))
            del ids[:end]

    def _passages(self, text: str, most: int) -> Tensor:
        start = text[: most * self.tokens * _CHARACTERS_A_TOKEN]
        ids = torch.tensor(self.tokenizer()(start)["input_ids"], dtype=torch.int64)
        count = len(ids) // self.tokens
        return ids[: count * self.tokens].view(count, self.tokens)[shuffled(range(count))[:most]]

    def _encode(
        self, tokenizer: Any, samples: list[list[str]], padding: str = "max_length"
    ) -> dict[str, Tensor]:
        """A sample is one text or a pair."""
        columns = [list(column) for column in zip(*samples, strict=True)]
        encoded = tokenizer(
            *columns, padding=padding, truncation=True, max_length=self.tokens, return_tensors="pt"
        )
        names = ("input_ids", "attention_mask", *["token_type_ids"] * (len(columns) > 1))
        return self._checked({name: encoded[name] for name in names if name in encoded})

    def _checked(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        if (encoded["input_ids"] >= self.vocabulary).any():
            raise ZeroskipError(
                f"the tokenizer gives ids past the model's {self.vocabulary:,}. Save the right one."
            )
        return self._arguments(encoded)

    def _arguments(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**encoded, "decoder_input_ids": encoded["input_ids"]} if self.has_decoder else encoded


def _start(lines: Iterator[str], characters: int = MOST_CHARACTERS) -> Iterator[str]:
    """The first lines, until they hold that many characters."""
    while characters > 0 and (line := next(lines, None)) is not None:
        characters -= len(line)
        yield line
