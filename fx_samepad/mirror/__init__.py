"""Running parts of a graph in a mirror, where SAME padding is torch's own. Start at `run`.

What a flip passes:    facts (from the table in `axes`), windows, narrows
Sizes and ranks:       facts, and inferred and estimates where a graph records none
Choosing and writing:  problem, flips, returned, strides
Stored tensors:        kernels, ownership, copy_back
"""
