"""What one node is, whichever tracer made it. Start at `dialects`.

dialects  the convolutions, pools and pads of each kind of graph
leaves    the modules that a graph calls
calls     running a node, and families of ops
uses      which users read a tensor's values, or an item of a tuple
effects   aliases, writes and switches of mode
checks    the assertions that a traced graph starts with
"""
