"""Running a model chunk by chunk along one axis, through all of its layers at once.

Start at `module`, and then read `plan` and `run`.

The call:      module, capture (Dynamo's graph), report
Once a graph:  writes (what shares memory), sizes (formulas for its shapes)
Once a size:   plan, from strides, cuts (how each op could be cut), choice, budget and stops
Each call:     run, producers, and queues for the chunks between them
The ops:       kernels, windows, norms, and cpu for quicker spellings there
"""
