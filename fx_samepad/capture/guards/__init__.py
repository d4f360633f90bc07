"""A guard checks, at call time, that something which a capture relied on still holds.

Start at `checks`, which shows the function that the guards become.

    builder    how a run adds guards
    checks     a guard, the set of them, and their compiled check
    tree       the path and the source of each module and tensor
    constants  the values that guards compare with
    sources    the expression by which a value is reached
"""
