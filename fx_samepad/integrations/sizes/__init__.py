"""The input sizes for which an exported program is right.

`declared` has what the user left open, and `guards` what export then assumed. `trials` runs the
program to find the guards that matter. Those are its `limits`, which `mismatch` spells as one
number for a runtime to check, and `rejected` in words. `branches` drops a guard that is not needed,
if `same_results` and `cases` prove that. All but `declared` import sympy, which is slow, so import
them late.
"""
