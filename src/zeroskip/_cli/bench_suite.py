"""`zeroskip bench suite`."""

from pathlib import Path
from typing import Annotated

import typer

from zeroskip._bench.rows import ROWS
from zeroskip._bench.suite import run_suite, select
from zeroskip._cli import options
from zeroskip._cli.output import progress_bars, say, show
from zeroskip._errors import ZeroskipError


def suite(
    only: Annotated[
        list[str] | None,
        typer.Option(help="Rows by name, by group (vector) or by wildcard. Repeat it, or use commas."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The JSON file, rewritten after each row.")
    ] = Path("zeroskip-suite.json"),
    resume: Annotated[bool, typer.Option("--resume", help="Keep the results that the file holds.")] = False,
    list_rows: Annotated[bool, typer.Option("--list", help="Name the rows and run nothing.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Rerun the published speed figures on one GPU. Exits with 1 if a row fails."""
    rows = select(ROWS, [name.strip() for names in only or [] for name in names.split(",")])
    if list_rows:
        width = max(len(row.name) for row in rows)
        print("\n".join(f"{row.name:{width}}  {row.case}" for row in rows))
        return
    chosen = options.choose_device(device)
    if chosen.type != "cuda":
        raise ZeroskipError(
            "the suite needs an NVIDIA GPU. On a CPU use `zeroskip bench linear`, conv or model."
        )
    options.check_output(output)
    with progress_bars():
        report = run_suite(rows, chosen, output, resume=resume, finished=lambda outcome: say(outcome.summary))
    show(report, as_json)
    if any(row.error for row in report.rows):
        raise typer.Exit(1)
