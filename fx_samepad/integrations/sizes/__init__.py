"""The input sizes for which an exported program is right.

`declared` has what the user left open, and `guards` what export then assumed. `trials` runs the
program to find the guards that matter. Those are its `limits`, which `mismatch` spells as one
number for a runtime to check. All but `declared` import sympy, which is slow, so import them late.
"""
