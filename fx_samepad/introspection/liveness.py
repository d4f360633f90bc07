"""What a function still needs while one of its calls is under way, read off its source.

pad = 1 if x.size(-1) % 2 else 0
x = scale * conv(F.pad(x, (pad, 1)))   # during `conv`, only `scale` is still live
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from .mentions import mentions_of

_LOOPS = (ast.For, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Inside these, it is not known where the code goes on, or what it holds.
_UNFOLLOWED = (ast.Try, ast.TryStar, ast.Match, ast.Lambda, *_COMPREHENSIONS)
_CALL_BACK = frozenset("reduce map filter starmap accumulate".split())
_ITERATE = frozenset(
    "enumerate zip range len reversed items values children named_children".split()
)
_BYTES_PER_POSITION = 2

_Point = tuple[int, int]  # a line and a column


class CallSite(NamedTuple):
    dead: frozenset[str]  # the variables whose present values are never read again
    waiting: frozenset[int]  # the offsets of code whose results may be held on Python's own stack


@functools.lru_cache(maxsize=4096)
def call_site(code: CodeType, offset: int) -> CallSite | None:
    """Return what is known of the call at a frame's `f_lasti`; None if nothing is."""
    spans = {
        index * _BYTES_PER_POSITION: ((line, column), (end_line, end_column))
        for index, (line, end_line, column, end_column) in enumerate(code.co_positions())
        if line and end_line and column is not None and end_column is not None
    }
    path = _path_to_call(code, spans[offset][1]) if offset in spans else []
    if not path or any(isinstance(node, _UNFOLLOWED) for node in path):
        return None
    call, statements = path[-1], [node for node in path if isinstance(node, ast.stmt)]
    if _may_hide_state(call, statements[-1]) or code.co_flags & inspect.CO_GENERATOR:
        return None
    held = [(_start(statements[-1]), _start(call))]
    for statement in statements[1:]:
        if isinstance(statement, ast.For | ast.With):  # it holds an iterator or a manager
            held.append((_start(statement), _start(statement.body[0])))
        if isinstance(statement, ast.For) and not _has_plain_iterator(statement):
            return None
    waiting = [at for at, (start, _) in spans.items() if any(a <= start < b for a, b in held)]
    dead = _stored_in(path[0]) | _read_in(path[0])
    dead -= {*_live_during(call, statements), *code.co_cellvars, *code.co_freevars}
    return CallSite(frozenset(dead), frozenset(waiting))


def _path_to_call(code: CodeType, end: _Point) -> list[ast.AST]:
    """Return the nodes from the function down to the call that ends there; none if it has none."""
    nodes = mentions_of(code).nodes or []
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    path = list[ast.AST](node for node in nodes if isinstance(node, ast.Call) and _end(node) == end)
    while path and path[0] in parents:
        path.insert(0, parents[path[0]])
    return path


def _may_hide_state(call: ast.AST, statement: ast.stmt) -> bool:
    """Whether an earlier call's result waits, as of `flags.pop()`, or a builtin calls back."""
    earlier = [each for each in _calls_in(statement) if _end(each) <= _start(call)]
    return bool(earlier) or not _CALL_BACK.isdisjoint(map(_callee, _calls_in(call)))


def _has_plain_iterator(loop: ast.For) -> bool:
    """Whether the loop goes over what its variables still show."""
    is_plain = _ITERATE.issuperset(map(_callee, _calls_in(loop.iter)))
    return is_plain and _read_in(loop.iter).isdisjoint(_stored_in(loop))


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _live_during(call: ast.AST, statements: Sequence[ast.stmt]) -> set[str]:
    """`statements` are the function and those around the call, the outermost first."""
    everything, live = _read_in(statements[0]), set[str]()
    for outer, inner in itertools.pairwise(statements):
        if isinstance(outer, _LOOPS):  # it may go round again
            live = live | _live_before([outer], live, everything)
        block = outer.body if inner in outer.body else outer.orelse  # type: ignore[attr-defined]
        if_left_early = live if isinstance(outer, ast.With) else set()
        live = if_left_early | _live_before(block[block.index(inner) + 1 :], live, everything)
    return _live_before(statements[-1:], live, everything, done=call)


def _live_before(
    block: Sequence[ast.stmt], live: set[str], everything: set[str], done: ast.AST | None = None
) -> set[str]:
    """Return the variables that may be read before they are assigned. `live` holds behind it."""
    for statement in reversed(block):
        if isinstance(statement, (ast.If, *_LOOPS)):
            branches = (statement.body, statement.orelse)
            header = statement.iter if isinstance(statement, ast.For) else statement.test
            live = _read_in(header).union(*(_live_before(b, live, everything) for b in branches))
        elif any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement)):
            live = everything
        elif isinstance(statement, ast.Assign):
            live = live.difference(*map(_stored_in, statement.targets)) | _read_in(statement, done)
        else:
            live = live | _read_in(statement, done)
    return live


def _read_in(node: ast.AST, done: ast.AST | None = None) -> set[str]:
    """Return the names that it reads, except inside `done`."""
    nodes = set(ast.walk(node)).difference(ast.walk(done) if done else ())
    updated = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
    names = [each for each in nodes if isinstance(each, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def _stored_in(node: ast.AST) -> set[str]:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _end(node: ast.expr) -> _Point:
    return node.end_lineno or 0, node.end_col_offset or 0


def _start(node: ast.AST) -> _Point:
    return node.lineno, node.col_offset  # type: ignore[attr-defined]
