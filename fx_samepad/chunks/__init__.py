"""Running a model chunk by chunk along one axis, through all of its layers at once.

Each step hands on to the next. Start at `module`.

The call:        module, and capture for Dynamo's graph
Once a graph:    writes (what shares memory), sizes (formulas for its shapes)
Once a size:     strides, cuts (how each op could be cut), plan (which are, and how), report
Each call:       run, which moves chunks between queues, and has kernels compute them
The kernels:     kernels, windows, norms, and cpu for quicker spellings there
"""
