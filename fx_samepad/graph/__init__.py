"""Reading and editing FX graphs, whichever tracer made them. Start at `find`.

The pass, in order:  tidy, find (which gives a `site`), steps, apply, emit
What a node is:      dialects, leaves, cats (with borders), chomps, crops, tables, leftovers
What is known:       shapes, arithmetic, recorded and propagation for sizes; effects for writes
                     and modes; shared for a module that is called twice
Tracing:             trace, signatures, checks, writes, no_grad, derivatives, and lower for this
                     package's layers
Exported graphs:     fakes, recurrent
"""
