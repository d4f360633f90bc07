"""Python's objects as proved code sees them. Each read is noted, and no write gets through.

Start at `builder`, which wraps each value. It hands reads and calls of a proxy to the next three.

    builder       `VariableBuilder`
    calls         calls of functions, classes and callable objects
    attributes    Python's lookup of an attribute
    children      the module's own children, parameters and buffers
    base          what those three need of the builder
    side_effects  writes by the code, and by the children that it calls
    polyfills     the builtins that understand proxies
    objects       the proxy for any other object
    records       the methods of enums and named tuples, which run unseen
    tree          where each module and tensor is
    reads         what was read, and the function that reads it again
"""
