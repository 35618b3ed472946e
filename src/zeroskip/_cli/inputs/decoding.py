"""A text file, line by line."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from zeroskip._errors import ZeroskipError

MOST_CHARACTERS = 2**24
_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1251."


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each ends in "\\n", whatever the file has. One that is too long to hold comes in pieces."""
    if path.is_dir():
        raise ZeroskipError(f"{path} is a folder, and this model takes text. Name a text file.")
    has_text = False
    try:
        with (
            path.open("rb") as file,
            # Three bytes hold a byte-order mark. With more, binary data could be taken for UTF-16.
            io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek()[:3])) as decoded,
        ):
            while (line := decoded.readline(MOST_CHARACTERS)) and "\0" not in line:
                has_text = has_text or not line.isspace()
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ZeroskipError(f"cannot decode {path}: {error}. {_REMEDY}") from error
    if line or not has_text:
        raise ZeroskipError(f"{path} is empty or is not text. {_REMEDY}")
