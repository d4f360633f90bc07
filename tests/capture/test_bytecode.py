"""The reading of opcodes and frames, which has to give the same answers on every Python."""

import sys
import types

import pytest

from fx_samepad.capture.introspection import bytecode
from fx_samepad.capture.introspection.bytecode import Access, Operand

LIMIT = 3


def captured(function, **names):
    """The function with the globals that mark its frames as the user's."""
    scope = bytecode.CapturedGlobals(names, __builtins__=__builtins__)
    return types.FunctionType(function.__code__, scope, closure=function.__closure__)


class Example:
    def method(self, x, skip, unread):
        import math

        global LIMIT
        LIMIT = math.inf
        self.own, self.child.padding = self.kernel, x.stride
        sizes = [self.child.dilation for _ in skip[1:2]]
        return len(sizes) if skip is None else self.child(x, mode="same")


def test_a_summary():
    summary = bytecode.summarize(Example.method.__code__)
    assert (summary.globals, summary.imports) == ({"len"}, {"math"})
    assert {"x", "skip"} <= summary.variables and "unread" not in summary.variables
    assert summary.maybe_none == {"skip"} and "mode" in summary.keywords
    assert summary.reads == {
        Access("inf", None),
        Access("stride", None),
        Access("dilation", "child"),
    }
    assert (summary.writes, summary.own_writes) == ({Access("padding", "child")}, {"own"})
    assert summary.writes_globals and summary.slices and "same" in summary.strings
    assert not bytecode.summarize((lambda x: x[0]).__code__).slices
    assert bytecode.summarize((lambda x: x[..., 1:]).__code__).slices


def branches_on_none(a, b):
    if a.mask is not None:
        return b


def assigns_on_the_same_line(a, b):
    return (b := a()) and b is None


def matches(a, b):
    match a:
        case (_, _):
            return b


UNSEEN = Operand()
IDENTITY_TESTS = [
    (lambda a, b: a is None, [Operand("a")], None),
    (lambda a, b: a is b, [Operand("b"), Operand("a")], ...),
    (lambda a, b: a is not True, [Operand("a")], True),
    (lambda a, b: a.b.c is sys.maxsize, [Operand("a", ("b", "c"))], ...),
    (lambda a, b: a[0] is None, [UNSEEN], None),
    (lambda a, b: a is b(), [UNSEEN, UNSEEN], ...),
    (lambda a, b: ((a or b) is None) + a + b + a, [UNSEEN], None),
    (branches_on_none, [Operand("a", ("mask",))], None),
    (assigns_on_the_same_line, [UNSEEN], None),
    (matches, [UNSEEN], ...),
]


@pytest.mark.parametrize(("function", "operands", "constant"), IDENTITY_TESTS)
def test_identity_tests(function, operands, constant):
    (test,) = bytecode.identity_tests(function.__code__)
    assert (list(test.operands), test.constant) == (operands, constant)


def test_a_builtin_over_a_generator_is_no_identity_test():
    assert not bytecode.identity_tests((lambda pads: any(n > 0 for n in pads)).__code__)


def test_the_watch_sees_each_tested_value_and_then_stands_down():
    def function(values):
        for value in values:
            found = value is None
            value = 0
        return found

    seen, before = [], sys.gettrace()
    watch = bytecode.IdentityWatch(lambda _test, variables: seen.append(variables["value"]))
    watch.expect(function.__code__)
    try:
        function([1])  # not captured, so not watched
        captured(function)([2, None])
    finally:
        watch.close()
    assert seen == [2, None] and sys.gettrace() is before


def test_only_try_and_with_are_handlers():
    def tries():
        try:
            return ask()  # noqa: F821
        finally:
            pass

    def enters(context):
        with context:
            pass

    def comprehends():
        return [ask() for _ in (1,)], list(ask() for _ in (1,))  # noqa: C400, F821

    assert bytecode.has_handler(enters.__code__)
    assert captured(tries, ask=bytecode.inside_handler)()
    assert captured(comprehends, ask=bytecode.inside_handler)() == ([False], [False])


def test_unpacking_is_told_from_a_loop():
    class Counting:
        def __iter__(self):
            return iter([bytecode.caller_unpacks()] * 3)

    first, _, _ = Counting()
    starred, *_ = Counting()
    assert (first, starred, next(iter(Counting()))) == (3, None, None)


def test_live_variables():
    def function(read_later, overwritten, never_again):
        total = never_again
        for step in (1, 2):
            position = positions()[0]  # noqa: F821
            overwritten = step
            total += overwritten
        return position, read_later, total

    position, *_ = captured(function, positions=bytecode.positions)(5, 6, 7)
    assert position.live == {"read_later": 5, "step": 2, "total": 8}


def test_values_that_wait_on_the_stack():
    def function(a, b, c):
        for _ in (1, 2):
            plain = a, b.real, positions()[0]  # noqa: F821
        computed = c + 1, positions()[0]  # noqa: F821
        chosen = 1 if c else 2, positions()[0]  # noqa: F821
        last = c, positions()[0]  # noqa: F821
        return plain[-1], computed[-1], chosen[-1], last[-1]

    found = captured(function, positions=bytecode.positions)(5, 6, 7)
    assert [position.hides_values for position in found] == [False, True, True, False]
    assert found[-1].live["c"] == 7


def test_the_arguments_of_a_bare_super():
    class Child(Example):
        def method(self):
            return super()

    child = Child()
    assert captured(Child.method, super=bytecode.super_arguments)(child) == (Child, child)


def test_who_is_calling_and_from_where():
    def asks():
        return bytecode.caller_is_captured()

    def function():
        return asks_now(), where(), where()  # noqa: F821

    is_captured, first, second = captured(
        function, asks_now=asks, where=bytecode.current_instruction
    )()
    assert is_captured and not asks() and first != second
    assert bytecode.current_instruction() is None


def raises():
    raise ValueError


@pytest.mark.parametrize(("function", "on_purpose"), [(raises, True), (lambda: int("x"), False)])
def test_an_error_that_was_raised_on_purpose(function, on_purpose):
    with pytest.raises(ValueError) as caught:
        function()
    assert bytecode.was_raised_on_purpose(caught.value) == on_purpose
