"""How an axis passes through each op: the one table behind the mirror and chunks. Start at `table`.

What a rule returns:  passage, and reach for the cells that a chunk reads
The rules:            arithmetic, layout, resampling
"""
