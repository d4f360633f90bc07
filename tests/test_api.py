"""Reports, and what bad input is told."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, images
from torch import nn
from wrappers import Subclass

import fx_samepad
from fx_samepad import SamePadError
from fx_samepad.cli import demo


def test_the_report_in_each_form():
    report = fx_samepad.explain(demo.build())
    assert report.summary() == "5 sites: 3 symmetric, 1 constant pad, 1 size-dependent pad."
    assert [row.name for row in report] == ["stem", "odd", "even", "wrapped", "head"]
    assert "n%2=0: (0,1), n%2=1: (1,1)" in str(report) and "<table>" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["sites"][2] == {
        **{"name": "even", "op": "conv2d", "was": "'same'", "becomes": "constant pad"},
        **{"kernel": [4, 4], "stride": [1, 1], "dilation": [1, 1], "padding": [1, 1]},
        **{"pads": "(1,2)", "holds_for": "every size", "reason": "uneven"},
        **{"mirrored": [], "copied": None, "advice": "", "copied_bytes": None},
    }


def test_explain_gives_a_refusal_as_a_row():
    model = Apply(lambda m, x: m.conv(F.pad(x, (0, 700 - x.shape[-1]))), conv=nn.Conv2d(2, 2, 3))
    (row,) = fx_samepad.explain(nn.Sequential(model), strict=True)
    assert (row.name, row.becomes) == (
        "0",
        "unchanged",
    ) and "grows with the input size" in row.reason


def strided():
    return nn.Sequential(*(Subclass(2, 2, 3, 2) for _ in range(4)))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda m: fx_samepad.transform("model"), TypeError, "not str"),
        pytest.param(
            lambda m: fx_samepad.transform(torch.jit.script(nn.ReLU())),
            TypeError,
            "scripted",
            marks=pytest.mark.torchscript,
        ),
        (lambda m: fx_samepad.transform(m, uneven="fast"), ValueError, "'pad', 'crop' or 'auto'"),
        (lambda m: fx_samepad.transform(m, specialize_for=images()[0]), TypeError, "tuple"),
        (lambda m: fx_samepad.explain(m, strikt=True), TypeError, "unknown option 'strikt'"),
        (lambda m: fx_samepad.transform(m, inplace=1), TypeError, "inplace must be True or False"),
        (lambda m: fx_samepad.backend(inplace=True), ValueError, "inplace"),
        (lambda m: fx_samepad.SamePadPass(uneven=1), ValueError, "uneven"),
        (lambda m: fx_samepad.verify(m, m, images()[0]), TypeError, "tuple"),
        (lambda m: fx_samepad.verify(m, m, (torch.ones(3),)), SamePadError, "rejects the example"),
        (
            lambda m: fx_samepad.transform(m, specialize_for=(torch.ones(1, 5, 8, 8),)),
            SamePadError,
            "rejects",
        ),
        (lambda m: fx_samepad.symbolic_trace(m, specialize_for=()), SamePadError, "rejects"),
    ],
)
def test_bad_input(call, kind, words):
    model = strided()
    with pytest.raises(kind, match=words):
        call(model)
    assert all(type(layer) is Subclass for layer in model)


def test_a_failure_to_trace_names_the_module_and_the_way_out():
    model = nn.Sequential(
        Subclass(2, 2, 3), nn.Sequential(Apply(lambda m, x: x if x.sum() > 0 else -x))
    )
    with pytest.raises(
        SamePadError, match=r"1\.0 \(Apply\)(.|\n)*nothing to do with padding.*transform\(model\)"
    ):
        fx_samepad.symbolic_trace(model)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", None)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"\[opacus\]"):
        fx_samepad.register_opacus()
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        fx_samepad.export_onnx(strided(), (images()[0],))


def test_each_error_can_be_made_from_its_message_as_torch_does_across_threads():
    pending = [fx_samepad.SamePadError]
    for kind in pending:
        pending += [sub for sub in kind.__subclasses__() if sub.__module__ == "fx_samepad.errors"]
        assert str(kind("the message")) == "the message"
    assert len(pending) > 1
