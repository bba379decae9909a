"""The root Typer application, which registers all commands."""

from typing import Annotated

import typer
from typer import Option

import spicefast
from spicefast.cli.commands import files, learning, paper, predicting
from spicefast.cli.help import SectionedHelpGroup

app = typer.Typer(
    cls=SectionedHelpGroup,
    help="Learn from sequences of symbols and predict what comes next.",
    epilog="`spicefast COMMAND --help` has a command's options and an example.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in learning, predicting, files, paper:
    app.add_typer(_module.app)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"spicefast {spicefast.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass
