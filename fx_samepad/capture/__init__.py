"""Proving one call of a `forward`: a graph that does the same at every size.

Python itself runs the code, on stand-ins that let no side effect through. Where Dynamo would guard
on a size, this runs every path, and merges the paths into one graph.

Start at `proof.prove`. Each part imports only from those below it.

    proof       the attempts at one call, and their result
    merge/      the runs of all paths -> one graph, whose pads are tables
    paths/      a run for each path through the code, and the checks on those runs
    variables/  Python's objects as the code sees them; each read is noted
    symbolic/   tensors and sizes as the code sees them; each op adds a node
    arguments, modes   what a proof takes for granted about a call
    allowed, refusals, frames   what may run, why to give up, and where the code stands
"""
