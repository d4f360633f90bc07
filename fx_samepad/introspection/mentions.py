"""What a function mentions, with the functions and comprehensions inside it.

The names come from its code object. How it uses them comes from its source, which is parsed only
when that is asked. Where there is no source, each answer is "it may".
"""

from __future__ import annotations

import ast
import enum
import functools
import itertools
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Access(NamedTuple):
    """`holder.attribute`. The holder is "self", an attribute's name, or None for anything else."""

    attribute: str
    holder: str | None
    is_write: bool


class IdentityTest(enum.Enum):
    NONE = enum.auto()  # `mask is None`
    OTHER = enum.auto()  # any other, such as `flag is True` or `self.mode is Mode.SAME`
    LOCAL = enum.auto()  # of those, one of a local value and no literal: `weight is self.weight`
    NO_SOURCE = enum.auto()  # there may be any


class Mentions:
    def __init__(self, code: CodeType) -> None:
        codes = list(_codes_in(code))
        constants = [constant for each in codes for constant in each.co_consts]
        tuples = [constant for constant in constants if type(constant) is tuple]
        self.names = {name for each in codes for name in each.co_names}  # attributes and globals
        self.strings = {constant for constant in constants if type(constant) is str}
        self.keywords = {name for names in tuples for name in names if type(name) is str}
        self._code = code

    @functools.cached_property
    def nodes(self) -> list[ast.AST] | None:
        """The function's syntax; None if its source is missing, or is not what was compiled."""
        functions = _functions_in("".join(linecache.getlines(self._code.co_filename)))
        nodes = [node for each in functions[self._code.co_firstlineno] for node in ast.walk(each)]
        words = {word for node in nodes for _, word in ast.iter_fields(node) if type(word) is str}
        return nodes if nodes and self.names <= words else None

    def accesses(self, attributes: Collection[str]) -> set[Access]:
        """How it reads and writes the attributes with these names."""
        named = self.names.intersection(attributes)
        if not named or self.nodes is None:
            return {Access(name, None, is_write) for name in named for is_write in (False, True)}
        return {
            Access(node.attr, self._holder(node.value), not isinstance(node.ctx, ast.Load))
            for node in self.nodes
            if isinstance(node, ast.Attribute) and node.attr in named
        }

    def _holder(self, node: ast.expr) -> str | None:
        is_method = "." in self._code.co_qualname.rpartition("<locals>.")[2]
        if isinstance(node, ast.Name) and is_method and node.id in self._code.co_varnames[:1]:
            return "self"
        return node.attr if isinstance(node, ast.Attribute) else None

    def reads_global(self, name: str) -> bool:
        if name not in self.names or self.nodes is None:
            return name in self.names
        return any(isinstance(node, ast.Name) and node.id == name for node in self.nodes)

    def has(self, syntax: type[ast.AST]) -> bool:
        return self.nodes is None or any(isinstance(node, syntax) for node in self.nodes)

    @functools.cached_property
    def catches_errors(self) -> bool:
        """Whether it goes on after an error, and does not just raise another."""
        if self.nodes is None:
            return bool(self._code.co_exceptiontable)
        handlers = [node for node in self.nodes if isinstance(node, ast.ExceptHandler)]
        ends = [handler.body[-1] for handler in handlers]
        return "suppress" in self.names or not all(isinstance(end, ast.Raise) for end in ends)

    def has_number_besides(self, numbers: Collection[int]) -> bool:
        if self.nodes is None or self.has(ast.USub):
            return True
        written = [node.value for node in self.nodes if isinstance(node, ast.Constant)]
        return any(type(number) is int and number not in numbers for number in written)

    @functools.cached_property
    def identity_tests(self) -> set[IdentityTest]:
        """Return the kinds of test that it makes with `is` or `match`."""
        if self.nodes is None:
            return {IdentityTest.NONE, IdentityTest.OTHER, IdentityTest.NO_SOURCE}
        found = {IdentityTest.NONE, IdentityTest.OTHER} if self.has(ast.Match) else set()
        for node in self.nodes:
            if isinstance(node, ast.Compare):
                pairs = itertools.pairwise([node.left, *node.comparators])
                for op, pair in zip(node.ops, pairs, strict=True):
                    if isinstance(op, ast.Is | ast.IsNot):
                        found |= self._kinds_of_test(pair)
        return found

    def _kinds_of_test(self, operands: tuple[ast.expr, ast.expr]) -> set[IdentityTest]:
        constants = [each.value for each in operands if isinstance(each, ast.Constant)]
        if None in constants:
            return {IdentityTest.NONE}
        has_class = any(ast.unparse(each).startswith("type(") for each in operands)
        if constants or has_class or all(map(self._is_stored, operands)):
            return {IdentityTest.OTHER}
        return {IdentityTest.OTHER, IdentityTest.LOCAL}

    def _is_stored(self, node: ast.expr) -> bool:
        """Whether it is `self`, a global or an attribute of those, and so is no local value."""
        while isinstance(node, ast.Attribute):
            node = node.value
        if not isinstance(node, ast.Name):
            return False
        codes = _codes_in(self._code)
        is_local = any(node.id in (*code.co_varnames, *code.co_cellvars) for code in codes)
        return not is_local or self._holder(node) == "self"


mentions_of = functools.lru_cache(maxsize=4096)(Mentions)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@functools.lru_cache(maxsize=32)
def _functions_in(source: str) -> dict[int, list[ast.AST]]:
    """Return the functions of a file by their first line, which may be that of a decorator."""
    functions: dict[int, list[ast.AST]] = defaultdict(list)
    try:
        tree = ast.parse(source)
    except SyntaxError:  # such as a notebook's cell
        return functions
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            first = [*getattr(node, "decorator_list", ()), node][0]
            functions[first.lineno].append(node)
    return functions
