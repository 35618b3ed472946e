"""Reports go to standard output. Progress and errors go to standard error."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from zeroskip._progress import ProgressLines, showing, track
from zeroskip._report import TEXT_WIDTH, Report, printable

_errors = Console(stderr=True, highlight=False)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
        return
    # A narrow terminal wraps whole lines, which reads better than names folded inside their cells.
    console = Console(highlight=False)
    options = console.options.update_width(max(console.width, TEXT_WIDTH))
    for segments in console.render_lines(report, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def say(message: str) -> None:
    _errors.print(Text(printable(message)), soft_wrap=True)


def show_error(message: str) -> None:
    _errors.print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)


@contextmanager
def quiet(is_quiet: bool) -> Iterator[None]:
    """An error that leaves the block is still shown."""
    _errors.quiet = is_quiet
    try:
        yield
    finally:
        _errors.quiet = False


def progress_bars() -> AbstractContextManager[None]:
    """Draws the library's long loops inside the block, or tells of them in lines if there is no terminal."""
    if not (_errors.is_interactive and _errors.file.isatty()):
        return showing(ProgressLines(say))
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=_errors,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    return showing(progress)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """One step of a command: a bar while it runs, and a line with its time when it has ended."""
    start = time.perf_counter()
    for _ in track(iter([None]), printable(description)):
        yield
    say(f"{description}: {time.perf_counter() - start:.1f} s")
