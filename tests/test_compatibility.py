"""What every later release has to keep: the public names and their arguments."""

import inspect

import fx_samepad
from fx_samepad import nn as layers

CONV = "stride=1, padding=0, dilation=1, groups=1"
POOL = "kernel_size, stride=None, padding=0"
UNEVEN = "*, uneven='auto'"
FACTORY = "padding_mode='zeros', device=None, dtype=None"
AVERAGE = f"{POOL}, ceil_mode=False, count_include_pad=None"
TOP = {
    "transform": "x, *, specialize_for=None, uneven=None, strict=False, inplace=False, "
    "mirror=False",
    "symbolic_trace": "model, *, concrete_args=None, **options",
    "explain": "x, args=None, kwargs=None, **options",
    "verify": "original, rewritten, args",
    "export": "model, args, kwargs=None, *, dynamic_shapes=None, target='torch', **options",
    "export_onnx": "model, args=(), f=None, *, mirror=False, **torch_onnx_export_kwargs",
    "backend": "inner='inductor', **options",
    "compile": "model, **kwargs",
    "chunked": "model, *, dim=None, chunk_bytes=None, progress=False",
    "explain_chunks": "model, args=None, kwargs=None",
    "stream": "model, args, kwargs=None, *, dim=-1",
    "register_opacus": "",
    "copy_back": "mirrored, original",
    "SamePadPass": "**options",
}
LAYERS = {
    "Conv": f"in_channels, out_channels, kernel_size, {CONV}, bias=True, {FACTORY}, {UNEVEN}",
    "ConvTranspose": "in_channels, out_channels, kernel_size, stride=1, padding=0, "
    f"output_padding=0, groups=1, bias=True, dilation=1, {FACTORY}",
    "MaxPool": f"{POOL}, dilation=1, return_indices=False, ceil_mode=False, {UNEVEN}",
    "AvgPool": f"{AVERAGE}, divisor_override=None, {UNEVEN}",
}
FUNCTIONS = {
    "conv": f"input, weight, bias=None, {CONV}, {UNEVEN}",
    "conv_transpose": "input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, "
    "dilation=1, *, output_size=None",
    "max_pool": f"input, {POOL}, dilation=1, ceil_mode=False, return_indices=False, {UNEVEN}",
    "avg_pool": f"input, {AVERAGE}, divisor_override=None, {UNEVEN}",
}


def signatures(home, names):
    def bare(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]

    return {name: bare(getattr(home, name)) for name in names}


def by_rank(table):
    return {f"{stem}{rank}d": text for stem, text in table.items() for rank in (1, 2, 3)}


def test_public_names_and_signatures():
    assert set(fx_samepad.__all__) == {*TOP, "nn", "SamePadError", "SamePadWarning"}
    assert signatures(fx_samepad, TOP) == TOP
    classes = by_rank(LAYERS) | {"AvgPool1d": f"{AVERAGE}, {UNEVEN}"}
    assert signatures(layers, set(layers.__all__) - {"functional"}) == classes
    assert signatures(layers.functional, layers.functional.__all__) == by_rank(FUNCTIONS)
