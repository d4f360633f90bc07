"""Running parts of a graph in a mirror, where SAME padding is torch's own. Start at `run`.

What a flip passes:    passages (from the table in `axes`), windows, narrows
Sizes and ranks:       facts, inferred, estimates
Choosing and writing:  problem, flips, returned, strides
Stored tensors:        kernels, ownership, copy_back
"""
