"""Sectioned help text. Typer's own sections need Rich, which is slow to import and truncates long words."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from spicefast.training.registry import METHODS

type _HelpRow = tuple[str, tuple[str, str]]


class SectionedHelpCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: list[_HelpRow] = []
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) and parameter.param_type_name == "argument":
                rows.append(("Arguments", (str(parameter.metavar), record[1])))
            elif record:
                rows.append((getattr(parameter, "rich_help_panel", None) or "Options", record))
            if parameter.name == "method":
                rows += [("Methods", (name, method.purpose)) for name, method in METHODS.items()]
        _write_sections(rows, formatter)


class SectionedHelpGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: Iterable[tuple[str, Any]] = self.commands.items()
        _write_sections(
            (
                (command.rich_help_panel, (name, command.help.partition("\n\n")[0]))
                for name, command in commands
            ),
            formatter,
        )


def _write_sections(rows: Iterable[_HelpRow], formatter: Any) -> None:
    sections = defaultdict[str, list[tuple[str, str]]](list, {"Arguments": [], "Options": []})
    for title, row in rows:
        sections[title].append(row)
    for title, section in sections.items():
        if section:
            with formatter.section(title):
                formatter.write_dl(section, col_max=24)
