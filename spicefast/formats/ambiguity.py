"""Refusals that offer options. An option is offered only after a trial with it has succeeded."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from spicefast.errors import DataError, UsageError

type Options = Mapping[str, Any]


class AmbiguousLayout(DataError):
    """Several layouts fit. Each of the `alternatives` holds the options that select one."""

    def __init__(self, cause: str, alternatives: Sequence[Options] = ()) -> None:
        super().__init__(f"{cause} Give {format_alternatives(alternatives)}." if alternatives else cause)
        self.cause = cause
        self.alternatives = alternatives


def filter_working_options(
    run_trial: Callable[[Options], object], alternatives: Iterable[Options]
) -> Iterator[Options]:
    """Yield the alternatives that `run_trial` accepts. One that is still ambiguous is extended."""
    for options in alternatives:
        try:
            run_trial(options)
        except AmbiguousLayout as error:
            extended = ({**options, **more} for more in error.alternatives if more.keys() - options.keys())
            yield from filter_working_options(run_trial, extended)
        except (DataError, UsageError):
            continue
        else:
            yield options


def format_alternatives(alternatives: Iterable[Options]) -> str:
    return ", or ".join(dict.fromkeys(map(_format_options, alternatives)))


def _format_options(options: Options) -> str:
    return " ".join(
        f"--{name} {shlex.quote(item)}"
        for name, value in options.items()
        for item in ([value] if isinstance(value, str) else value)
    )
