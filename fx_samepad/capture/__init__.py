"""Capturing a `forward` as graphs that hold at every size, with the guards that they rest on.

It works like Dynamo in small, with two differences. Python itself runs the code, on proxies. And
where Dynamo would guard on a size, this runs every path, and merges the paths into one graph.

Start at `proof.prove`. Each part imports only from those below it.

    proof           the attempts at one module, and their result
    merge/          the runs of all paths -> one graph, whose pads are tables
    paths/          the kinds of call, and a run for each path through the code
    variables/      Python's objects as the code sees them; each read adds a guard
    symbolic/       tensors and sizes as the code sees them; each op adds a node
    guards/         sources, guards, and the function that checks them
    refusals        each reason to give up, with its remedy
    introspection/  what bytecode, frames and references say, with no code run
"""
