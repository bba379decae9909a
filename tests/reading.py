"""Helpers for the tests of readers."""

import re
import shlex

import numpy as np

import spicefast

_SUGGESTED_OPTIONS_PATTERN = re.compile(
    r"(?:Give|with|, or) ((?:--[\w-]+ (?:'[^']*'|\S+?)(?: (?=--)|(?=[.,]?(?: |$))))+)"
)


def parse_args(args):
    options = {}
    for name, value in zip(args[::2], args[1::2], strict=True):
        options.setdefault(name[2:].replace("-", "_"), []).append(value)
    return {name: values if name in ("time", "activity") else values[0] for name, values in options.items()}


def parse_suggestions(message):
    """Return each set of options that an error message suggests."""
    return [parse_args(shlex.split(text)) for text in _SUGGESTED_OPTIONS_PATTERN.findall(message)]


def read_cases(data, **options):
    dataset = spicefast.read(data, **options)
    return dict(zip(map(str, dataset.get_names()), dataset, strict=True))


def get_gaps(dataset):
    """Return the seconds between each case's events, to the millisecond."""
    times = np.split(dataset.corpus.times, dataset.corpus.offsets[1:-1])
    return {
        str(name): np.diff(case_times).round(3).tolist()
        for name, case_times in zip(dataset.get_names(), times, strict=True)
    }
