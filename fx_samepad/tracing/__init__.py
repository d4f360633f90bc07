"""`symbolic_trace`: a torch.fx trace that freezes nothing in silence. Start at `trace`.

trace     traces again, with more leaves or fixed arguments, until the graph is right
frozen    finds what a trace depends on; `arguments` does so for optional arguments
tracer    one trace, with signatures, writes and derivatives for what torch.fx loses
"""
