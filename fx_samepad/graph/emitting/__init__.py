"""Planning each site that was found, and writing the plan into the graph. Start at `steps`.

steps    the plan of each site; `shared` settles it for a module that is called twice
apply    applies the steps, with the nodes that `emit` writes
lower    replaces this package's layers with torch's
no_grad  writes a block without gradients as calls of `detach`
"""
