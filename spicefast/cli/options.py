"""The options that several commands share, and those that come from the methods' registry."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import spicefast
from spicefast.errors import UsageError
from spicefast.formats.registry import FORMATS, Format
from spicefast.options import Device
from spicefast.training import options
from spicefast.training.registry import METHODS

HARDWARE_PANEL = "Hardware"
_read_option = partial(Option, rich_help_panel="Reading the data (worked out from the file by default)")
_hardware_option = partial(Option, rich_help_panel=HARDWARE_PANEL)
_filter_option = partial(Option, rich_help_panel="Filters")

DataArgument = Annotated[
    list[str],
    Argument(metavar="DATA", help="Sequences or an event log: files, folders, or - for standard input."),
]
FormatOption = Annotated[
    Format | None, _read_option("--format", metavar="FORMAT", help=f"One of {', '.join(sorted(FORMATS))}.")
]
SeparatorOption = Annotated[
    str | None, _read_option(metavar="TEXT", help="What stands between cells or symbols, such as ; or tab.")
]
CaseOption = Annotated[
    str | None,
    _read_option(
        metavar="COLUMN", help="The column of case ids, by name or number. With none, all rows are one case."
    ),
]
ActivityOption = Annotated[
    list[str] | None, _read_option(metavar="COLUMN", help="The column of symbols. Repeat it to join several.")
]
TimeOption = Annotated[
    list[str] | None,
    _read_option(
        "--time", metavar="COLUMN", help="The column of times. With none, the file's order is kept."
    ),
]
DatesOption = Annotated[
    str | None,
    _read_option(metavar="ORDER", help="day-first, month-first, year-first, serial or a strptime pattern."),
]
UseOption = Annotated[
    list[str] | None, _read_option(metavar="COLUMN", help="Another column to learn from. Repeat it for more.")
]
SequenceOption = Annotated[
    str | None,
    _read_option("--sequence", metavar="COLUMN", help="The column with a whole sequence in each cell."),
]
EncodingOption = Annotated[
    str | None,
    _read_option(metavar="NAME", help="The text's encoding, if not UTF-8, UTF-16 or Windows-1252."),
]
DecimalOption = Annotated[
    str | None, _read_option(metavar="MARK", help="The decimal mark of attributes: . or ,")
]
DuplicatesOption = Annotated[
    str | None, _read_option(metavar="ACTION", help="drop or keep the events that several files repeat.")
]
SessionGapOption = Annotated[
    str | None,
    _read_option(metavar="DURATION", help="Start a new session after this long, such as 30m, or none."),
]
EndsWithOption = Annotated[
    list[str] | None, Option(metavar="SYMBOL", help="An activity that finishes a case. Repeat it for more.")
]
TargetOption = Annotated[
    str | None, Option(metavar="COLUMN", help="A column with a label for each whole case, to learn too.")
]
OutcomeOption = Annotated[
    list[str] | None,
    Option(metavar="SYMBOL", help="Learn whether this symbol is still to come. Repeat it for more."),
]
DeadlineOption = Annotated[
    str | None, Option(metavar="DURATION", help="A case is late if it lasts longer than this, such as 30d.")
]
ThreadsOption = Annotated[
    int | None, _hardware_option(metavar="N", help="Threads to use.  [default: all cores]")
]
DeviceOption = Annotated[
    Device, _hardware_option(help="auto ranks on the CPU, and trains on a GPU if one works.")
]
SchedulerOption = Annotated[
    str | None,
    _hardware_option(
        metavar="ADDRESS", help="Send the work to this Dask scheduler, or to local workers with local."
    ),
]
ModelOption = Annotated[
    str, Option("--model", "--onnx", metavar="MODEL", help="A spicefast model, or your own ONNX classifier.")
]
SeedOption = Annotated[int, Option(metavar="N", help="The same seed and thread count give the same result.")]
FalseAlarmsOption = Annotated[
    str | None,
    Option(metavar="RATE", help="Flag at most this share of normal sequences.  [default: as training chose]"),
]
AsOfOption = Annotated[
    str | None,
    Option(
        metavar="DATE", help="Cases have been silent until then, or last-event.  [default: the log's end]"
    ),
]
PrefixesArgument = Annotated[
    list[str],
    Argument(
        metavar="PREFIXES", help="Unfinished sequences or cases: files, folders, or - for standard input."
    ),
]
TopOption = Annotated[int, Option(metavar="K", help="How many symbols to rank.")]
TableOutputOption = Annotated[
    str,
    Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file, or - to print."),
]
VocabularyOption = Annotated[
    str | None,
    Option(
        "--vocabulary",
        metavar="FILE",
        help="For your own classifier: the vocabulary.json of `build-windows`.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def _declare_read_options(
    format: FormatOption = None,
    separator: SeparatorOption = None,
    case: CaseOption = None,
    activity: ActivityOption = None,
    time: TimeOption = None,
    dates: DatesOption = None,
    use: UseOption = None,
    sequence: SequenceOption = None,
    encoding: EncodingOption = None,
    decimal: DecimalOption = None,
    duplicates: DuplicatesOption = None,
    session_gap: SessionGapOption = None,
) -> None:
    pass


def _declare_filter_options(
    no_end: Annotated[bool, _filter_option("--no-end", help="Never rank the end of a sequence.")] = False,
    no_repeats: Annotated[
        bool, _filter_option("--no-repeats", help="Never rank a symbol that the prefix has.")
    ] = False,
    only: Annotated[
        str | None, _filter_option(metavar="FILE", help="Rank only these symbols, one a line.")
    ] = None,
) -> None:
    pass


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that exclude symbols from rankings. `command` receives them as keyword arguments."""
    return _append_parameters(command, inspect.signature(_declare_filter_options).parameters.values())


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the read options. `command` receives them as keyword arguments."""
    return _append_parameters(command, inspect.signature(_declare_read_options).parameters.values())


def add_event_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the read options that apply to a live event stream."""
    options = inspect.signature(_declare_read_options).parameters.values()
    return _append_parameters(
        command, (x for x in options if x.name not in ("format", "sequence", "duplicates"))
    )


def add_method_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of every training method. `command` receives them as keyword arguments."""
    return _append_parameters(
        command, (_build_method_parameter(name, uses) for name, uses in _collect_method_options().items())
    )


def parse_list_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with list-valued options, such as `--hidden 64,32`, parsed into lists."""
    list_item_types = {
        option.name: option.spec.kind
        for method in METHODS.values()
        for option in method.iter_options()
        if option.spec.is_list
    }
    return {
        name: parse_numbers(name, value, list_item_types[name])
        if name in list_item_types and value is not None
        else value
        for name, value in settings.items()
    }


def _append_parameters(
    command: Callable[..., None], extra_parameters: Iterable[inspect.Parameter]
) -> Callable[..., None]:
    declared_parameters = [
        x for x in inspect.signature(command).parameters.values() if x.kind is not x.VAR_KEYWORD
    ]
    command.__signature__ = inspect.Signature([*declared_parameters, *extra_parameters])  # type: ignore[attr-defined]
    return command


def _collect_method_options() -> dict[str, dict[str, options.Option]]:
    """Return the option declarations, keyed by option name and then by method name."""
    specs_by_option = defaultdict[str, dict[str, options.Option]](dict)
    for method_name, method in METHODS.items():
        for option in method.iter_options():
            specs_by_option[option.name][method_name] = option
    return specs_by_option


def _build_method_parameter(name: str, specs_by_method: Mapping[str, options.Option]) -> inspect.Parameter:
    methods_by_description = defaultdict[str, list[str]](list)
    for method, (_, default, text, spec) in specs_by_method.items():
        default_text = ",".join(map(str, default or ())) if spec.is_list else default
        methods_by_description[text + f" (default {default_text})" * bool(default_text)].append(method)
    panel: str | None
    if all(METHODS[method].is_network() for method in specs_by_method):
        panel = "Options of the networks"
        help_text = " ".join(
            f"{', '.join(methods)}: {text}." for text, methods in methods_by_description.items()
        )
    else:
        panel = f"Options of {method}" if len(specs_by_method) == 1 else None
        help_text = " ".join(f"{text[0].upper()}{text[1:]}." for text in methods_by_description)
    flags = [f"--{name.replace('_', '-')}", *["-k"] * (name == "window")]
    value_type, metavar = (str, "N,N") if spec.is_list else (spec.kind, "N" if spec.high else None)
    option = Option(*flags, help=help_text, metavar=metavar, rich_help_panel=panel)
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation
    )


def load_model(path: str, **where: Any) -> "spicefast.Model":
    """Load the model at `path` without a warm-up, which does not benefit a command's single request."""
    return spicefast.load(path, warm_up=False, **where)


def parse_paths(names: list[str]) -> Any:
    return names[0] if len(names) == 1 else [name if name == "-" else Path(name) for name in names]


def parse_rate(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise UsageError(f"--false-alarms is {text!r}. Give a rate such as 1% or 0.01.") from None


def parse_numbers(name: str, text: str, kind: type[float]) -> list[Any]:
    try:
        return [kind(item) for item in text.replace(",", " ").split()]
    except ValueError:
        raise UsageError(
            f"--{name} is {text!r}. Give numbers with commas between them, such as 2,3."
        ) from None
