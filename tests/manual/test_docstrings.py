"""The reference is made from the docstrings, so they are complete and their examples run."""

import doctest
import inspect
import re

import pytest
import torch

import fx_samepad

ERRORS = {"SamePadError", "SamePadWarning"}
TOP = [getattr(fx_samepad, name) for name in sorted({*fx_samepad.__all__} - ERRORS - {"nn"})]
LAYERS = [getattr(fx_samepad.nn, name) for name in fx_samepad.nn.__all__]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("public", TOP + LAYERS, ids=lambda public: public.__name__)
def test_the_example_gives_what_it_shows(public):
    scope = {"torch": torch, "fx_samepad": fx_samepad}
    example = doctest.DocTestParser().get_doctest(public.__doc__, scope, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("public", TOP, ids=lambda public: public.__name__)
def test_each_argument_is_described(public):
    described = re.findall(r"(?m)^    \**(\w+): ", inspect.getdoc(public))
    assert set(inspect.signature(public).parameters) <= set(described)
