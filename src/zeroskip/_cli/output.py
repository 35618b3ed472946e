"""Reports go to standard output. Progress and errors go to standard error."""

import json
import sys
from contextlib import AbstractContextManager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from zeroskip._progress import showing
from zeroskip._report import Report


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    elif sys.stdout.isatty():
        Console(highlight=False).print(report)
    else:
        print(report)


def show_error(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("Error: ", "bold red"), message))


def progress_bars() -> AbstractContextManager[None]:
    """Draws the library's long loops inside the block, if there is a terminal to draw on."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return showing(
        Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
    )
