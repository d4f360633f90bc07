"""The prover, the spelling and the planner against plain Python and brute force."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fx_samepad.core.expr import Expr, size_of
from fx_samepad.core.geometry import Window, table_for
from fx_samepad.core.kinds import Kind
from fx_samepad.core.ops import padded_op
from fx_samepad.core.periodic import Periodic, cells, fit
from fx_samepad.core.plan import make_plan, plan_crop
from fx_samepad.core.sizes import Undecidable, Unprovable, explore, span
from fx_samepad.core.spell import spell_convention, spell_pads

N, M = size_of(None, -1), size_of(None, -2)
GRID = list(itertools.product(range(1, 8), range(1, 5), range(1, 4)))
PYTHON = {
    name: getattr(operator, name) for name in "add sub mul truediv floordiv mod neg abs".split()
}
PYTHON |= {"max": max, "min": min, "ceil": math.ceil, "floor": math.floor, "int": int}
PYTHON |= {"round": round, "gt": operator.gt, "eq": operator.eq}


def node(ops, *operands):
    return st.builds(lambda op, *args: Expr(op, args), st.sampled_from(ops.split()), *operands)


expressions = st.recursive(
    st.just(N) | st.integers(-4, 9),
    lambda inner: (
        node("add sub max min gt eq", inner, inner)
        | node("mul truediv floordiv mod", inner, st.sampled_from([2, 3, 4, 2.0, -2]))
        | node("neg abs ceil floor int round", inner)
    ),
    max_leaves=6,
)


def python_value(expr, n):
    if isinstance(expr, Expr):
        return PYTHON[expr.op](*(python_value(arg, n) for arg in expr.args))
    return n if expr is N else expr


def members(progression, limit):
    start, step, length = progression
    return range(start, limit, step)[:length]


@settings(max_examples=400)
@given(expressions)
def test_cases_cover_every_size_once_and_agree_with_python(expr):
    answers = []
    try:
        for case in explore():
            truth = case.truth(Expr("gt", (expr, 1)))
            answers += [(n, truth) for n in members(span(case.region, N), 80)]
    except Undecidable as why:
        assert "rounding" in str(why)
        return
    assert sorted(answers) == [(n, python_value(expr, n) > 1) for n in range(1, 80)]


@settings(max_examples=400)
@given(expressions, st.integers(2, 6))
def test_a_fitted_table_agrees_with_python(expr, modulus):
    expr = Expr("floor", (expr,)) % modulus
    try:
        table = fit(cells([expr]))
    except Undecidable:
        return
    assert all(table.at({N: n}) == (python_value(expr, n),) for n in range(1, 200))


@pytest.mark.parametrize("threshold", [2, 4, 600, 10**6])
def test_a_value_that_changes_at_one_size_has_no_table(threshold):
    with pytest.raises(Undecidable):
        fit(cells([Expr("gt", (N, threshold))]))


def test_the_budget_admits_real_strides_and_stops_absurd_ones():
    assert fit(cells([N % 512])).periods == (512,)
    with pytest.raises(Unprovable, match="4096 cases"):
        cells([N % 10**9])


@given(st.lists(st.integers(1, 5), min_size=1, max_size=2), st.data())
def test_any_table_is_spelled_right(periods, data):
    pair = st.tuples(st.integers(-2, 5), st.integers(-2, 5))
    size = math.prod(periods)
    values = data.draw(st.lists(pair, min_size=size, max_size=size))
    axis = Periodic((N, M)[: len(periods)], tuple(periods), tuple(values))
    for n, m in itertools.product(range(1, 12), repeat=2):
        sizes = {N: n, M: m}
        assert tuple(spell_pads([axis], sizes.__getitem__)) == axis.at(sizes)


def tensorflow_pads(n, k, s, d):
    total = max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0)
    return total // 2, total - total // 2


def windows(n, k, s, d, left, right):
    return list(range(-left, n + right - (k - 1) * d, s))


@pytest.mark.parametrize(("k", "s", "d"), GRID)
def test_plans_are_right_and_minimal(k, s, d):
    sizes = range(1, 40)
    wanted = {n: windows(n, k, s, d, *tensorflow_pads(n, k, s, d)) for n in sizes}
    serving = [
        pair
        for pair in itertools.product(range(22), repeat=2)
        if all(windows(n, k, s, d, *pair) == wanted[n] for n in sizes)
    ]
    geometry = (Window(k, s, d),)
    op = padded_op(Kind.CONV, geometry, table_for("same", geometry))
    planned = make_plan(op)
    for n in sizes:
        left, right = (side + planned.inner[0] for side in planned.outer.axes[0].at({N: n}))
        assert windows(n, k, s, d, left, right) == wanted[n]
        assert spell_convention("same", geometry[0].extent, s, n) == tensorflow_pads(n, k, s, d)
        cropped = plan_crop(padded_op(Kind.CONV, geometry, op.table.at({N: n})), {N: n})
        everything = windows(n, k, s, d, cropped.inner[0], cropped.inner[0])
        assert (
            everything[cropped.crops[0].front : len(everything) - cropped.crops[0].back]
            == wanted[n]
        )
    assert planned.outer.is_empty == any(left == right for left, right in serving)
    assert planned.outer.is_constant == bool(serving)
    if serving:
        assert sum(planned.outer.axes[0].values[0]) == min(abs(a - b) for a, b in serving)
