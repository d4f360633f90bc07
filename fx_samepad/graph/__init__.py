"""Reading and editing FX graphs, whichever tracer made them. `rewrite.py` runs the stages.

finding/   reads each padded op as a `site`
emitting/  plans each site, and writes the plan into the graph
sizes/     what a graph shows of its tensors' sizes; `analysis` holds that with its effects
nodes/     what one node is, and what it may change
"""
