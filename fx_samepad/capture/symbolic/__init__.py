"""Tensors and sizes as captured code sees them, and the graph that its ops are recorded in.

Start at `recorder`.

    recorder   the `TorchFunctionMode` that records one run
    integers   sizes that are kept in integer tensors
    sizes      symbolic sizes and shapes
    tensors    proxies for tensors, and for their dtypes and devices
    floats     up to which size arithmetic in floats is exact
    shape_env  the branches on sizes, which the prover in `core.sizes` decides
    state      a run's region of sizes, its budget and its refusal
    pad_usage  where the pads went, even if the proof fails
    config     the settings of one attempt
"""
