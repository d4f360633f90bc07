"""The codecs and VAEs that the timed suites use, and the time to export a codec."""

import statistics
from collections.abc import Iterator

import torch

import fx_samepad

from . import codec_zoo
from .codec_zoo import Codec
from .overhead import in_fresh_process
from .timing import Record, Setup

RATIOS = [8, 5, 4, 2]
LARGE = {
    "Encodec encoder, 5 s": Codec(
        lambda: codec_zoo.encodec("Encoder", 32, RATIOS), (1, 1, 120_001)
    ),
    "Encodec encoder, 0.1 s": Codec(lambda: codec_zoo.encodec("Encoder", 32, RATIOS), (1, 1, 2560)),
    "AutoencoderKL encoder, 512x512": Codec(
        lambda: codec_zoo.image_vae((32, 64, 128, 128), 32), (1, 3, 512, 512)
    ),
    "Wan VAE, 9 frames of 192x64": Codec(lambda: codec_zoo.WanVae(96), (1, 3, 9, 192, 64)),
    "Narrow Wan VAE, 9 frames of 96x96": Codec(lambda: codec_zoo.WanVae(24), (1, 3, 9, 96, 96)),
}
SMALL = {"SEANet encoder": codec_zoo.CODECS["SEANet encoder"]}
ENCODERS = {
    "Encodec": lambda: codec_zoo.encodec("Encoder", ratios=RATIOS),
    "Mimi": lambda: codec_zoo.mimi("Encoder", ratios=[8, 6, 5, 4]),
    "SEANet": lambda: codec_zoo.seanet("Encoder", ratios=RATIOS, causal=True),
}


def export_encoder(name: str, form: str, exporter: str) -> None:
    model, x = ENCODERS[name]().eval(), torch.randn(2, 1, 9600)
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    if form == "twin":
        model = codec_zoo.with_constant_pads(model)
    if exporter == "onnx":
        export = torch.onnx.export if form == "twin" else fx_samepad.export_onnx
        export(model, (x,), dynamic_shapes=shapes, verbose=False)
    else:
        export = torch.export.export if form == "twin" else fx_samepad.export
        export(model, (x,), dynamic_shapes=shapes)


def codec_export(setup: Setup) -> Iterator[Record]:
    """Converting and exporting an encoder at open length, against its twin with constant pads."""

    def timed(*case: str) -> float:
        return in_fresh_process(
            "from benchmarks.codec_costs import *\n"
            "from benchmarks.overhead import seconds\n"
            f"ENCODERS[{case[0]!r}]()\n"  # which imports its package
            f"print(seconds(lambda: export_encoder(*{case!r})))"
        )

    for name in setup.pick(ENCODERS, ["SEANet"]):
        for exporter in setup.pick(("export", "onnx"), ("export",)):
            rounds = range(setup.pick(3, 1))
            pairs = [[timed(name, form, exporter) for form in ("twin", "ours")] for _ in rounds]
            twin, ours = (round(statistics.median(times), 1) for times in zip(*pairs, strict=True))
            slowdown = round(statistics.median(b / a for a, b in pairs), 2)
            yield {"model": name, "to": exporter, "twin s": twin, "ours s": ours, "ratio": slowdown}
