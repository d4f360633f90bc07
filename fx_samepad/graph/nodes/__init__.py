"""What one node is, whichever tracer made it. Start at `dialects`.

dialects  the convolutions, pools and pads of each kind of graph
leaves    the modules that a graph calls
effects   aliases, writes and switches of mode
checks    the assertions that a traced graph starts with
"""
