"""Python's objects as captured code sees them. Each read adds a guard, and no write gets through.

Start at `builder`, which wraps each value. It hands reads and calls of a proxy to the next three.

    builder       `VariableBuilder`
    calls         calls of functions, classes and callable objects
    attributes    Python's lookup of an attribute
    children      the module's own children, parameters and buffers
    base          what those three need of the builder
    side_effects  writes by the code, and by the children that it calls
    polyfills     the builtins that understand proxies
    objects       the proxy for any other object
"""
