"""The command line: parse, call the library, show."""

import sys
from collections.abc import Sequence

import torch
import typer

from zeroskip._cli import bench_layers, bench_suite, doctor
from zeroskip._cli.output import show_error
from zeroskip._errors import ZeroskipError

app = typer.Typer(
    help="Turns the zeros in a PyTorch model into speed and memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

bench = typer.Typer(help="Time sparse against dense, with a check of each result.", no_args_is_help=True)
bench.command()(bench_layers.linear)
bench.command()(bench_layers.conv)
bench.command()(bench_suite.suite)
app.add_typer(bench, name="bench")
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="zeroskip")
    except (ZeroskipError, OSError, torch.OutOfMemoryError) as error:
        show_error(str(error))
        sys.exit(1)
