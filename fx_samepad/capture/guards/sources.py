"""A source is the expression by which a value is reached, from `self` or from a global."""

from __future__ import annotations

import functools
import keyword
from typing import NamedTuple


class Source(NamedTuple):
    """`step` is an expression in which `{}` is the holder's value."""

    holder: Source | None
    step: str

    def then(self, step: str) -> Source:
        return Source(self, step)

    def attribute(self, name: str) -> Source:
        return self.then(attribute_of("{}", name))

    def member(self, store: str, name: str) -> Source:
        """A child, parameter or buffer. `getattr` is slower, and a tracer would intercept it."""
        return self.then(f"{{}}.__dict__[{store!r}]").then(f"{{}}[{name!r}]")


SELF = Source(None, "self")


def then(source: Source | None, step: str) -> Source | None:
    """What a value with no source holds has none either."""
    return source and source.then(step)


def attribute_of(holder: str, name: str) -> str:
    """The code for an attribute. A container names its children with digits."""
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{holder}.{name}"
    return f"getattr({holder}, {name!r})"


def expression_for(path: str) -> str:
    """How generated code gets from `self` to a submodule or attribute."""
    return functools.reduce(attribute_of, filter(None, path.split(".")), "self")
