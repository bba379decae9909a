"""Every public name documents its parameters and return value, and has an example that runs."""

import doctest
import inspect
import re
from operator import attrgetter

import numpy as np
import pytest

import spicefast

PUBLIC_METHODS = [
    f"{owner}.{name}"
    for owner in ("Model", "Rankings", "Results", "Tracker")
    for name, value in inspect.getmembers(
        getattr(spicefast, owner), lambda x: inspect.isfunction(x) or inspect.ismethod(x)
    )
    if not name.startswith("_") and value.__module__.startswith("spicefast")
]
# `Model.watch` calls it, with arguments of internal types.
PUBLIC_METHODS.remove("Tracker.write")
PUBLIC_NAMES = [*spicefast.__all__, *PUBLIC_METHODS, "Predictor.probabilities", "Vocabulary.encode"]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_matches_signature_and_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = attrgetter(name)(spicefast)
    docstring = inspect.cleandoc(value.__doc__)
    if inspect.isroutine(value):
        signature = inspect.signature(value)
        documented_parameters = (
            ", ".join(re.findall(r"^    ([\w, *]+): ", docstring, re.MULTILINE)).replace("*", "").split(", ")
        )
        assert set(signature.parameters) - {"self"} == set(documented_parameters) - {""}
        assert ("\nReturns:" in docstring) == (signature.return_annotation is not None)
    example = doctest.DocTestParser().get_doctest(
        docstring, {"spicefast": spicefast, "np": np}, name, None, 0
    )
    assert example.examples
    # The demo takes seconds, and has a separate test.
    assert name == "run_demo" or not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
