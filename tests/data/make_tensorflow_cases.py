"""Record what TensorFlow computes for padding='SAME', in PyTorch's layouts.

Usage: python make_tensorflow_cases.py SEED CASES_PER_KIND OUT.jsonl.gz   (needs tensorflow-cpu)
Values are small integers, so every result but avg_pool is exact in float32.
"""

import gzip
import json
import os
import sys

import numpy as np

# With oneDNN off, TensorFlow's 3-D kernels leave its documented rule when stride > kernel + 1.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
import tensorflow as tf

seed, per_kind, out = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
rng = np.random.default_rng(seed)
CONV = {1: tf.nn.conv1d, 2: tf.nn.conv2d, 3: tf.nn.conv3d}


def ints(lo, hi, n):
    return [int(v) for v in rng.integers(lo, hi + 1, n)]


def values(shape):
    return rng.integers(-4, 5, shape).astype("float32")


def last(x):
    return tf.constant(np.moveaxis(x, 1, -1))


def draw(op, rank):
    top = {1: 19, 2: 10, 3: 6}[rank]
    size, kernel, stride = ints(1, top, rank), ints(1, 7 - rank, rank), ints(1, 4, rank)
    dilation = ints(1, 3, rank) if op.startswith("conv") and rng.random() < 0.35 else [1] * rank
    if op == "conv_transpose":
        size = ints(1, max(top // 3, 2), rank)
    x = values([1, 2, *size])
    case = {"op": op, "kernel": kernel, "stride": stride, "dilation": dilation, "x": x}
    if op == "conv":
        case["w"] = w = values([2, 2, *kernel])
        y = CONV[rank](
            last(x),
            np.moveaxis(w, (0, 1), (-1, -2)),
            stride[0] if rank == 1 else [1, *stride, 1],
            "SAME",
            dilations=dilation[0] if rank == 1 else [1, *dilation, 1],
        )
    elif op == "conv_transpose":
        case["w"] = w = values([2, 1, *kernel])
        # TensorFlow takes any output size that a forward SAME conv maps back onto the input size.
        shorter = [int(rng.integers(0, s)) if rng.random() < 0.3 else 0 for s in stride]
        case["output_size"] = target = [
            n * s - c for n, s, c in zip(size, stride, shorter, strict=True)
        ]
        y = tf.nn.conv_transpose(
            last(x),
            np.moveaxis(w, (0, 1), (-1, -2)),
            [1, *target, 1],
            stride,
            "SAME",
            dilations=dilation,
        )
    else:
        y = getattr(tf.nn, op)(last(x), kernel, stride, "SAME")
    case["y"] = np.moveaxis(y.numpy(), -1, 1)
    return {
        k: (v.astype(int) if k != "y" or op != "avg_pool" else v.astype(float).round(6)).tolist()
        if isinstance(v, np.ndarray)
        else v
        for k, v in case.items()
    }


with gzip.GzipFile(out, "wb", mtime=0) as f:
    for op in ("conv", "conv_transpose", "max_pool", "avg_pool"):
        for rank in (1, 2, 3):
            kept = refused = 0
            while kept < per_kind:
                try:
                    f.write((json.dumps(draw(op, rank), separators=(",", ":")) + "\n").encode())
                    kept += 1
                except (tf.errors.OpError, ValueError):
                    refused += 1
            print(op, rank, "kept", kept, "TensorFlow refused", refused)
