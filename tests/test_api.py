"""Reports, `verify`, and what bad input is told."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from checks import Apply, export, images
from torch import nn
from wrappers import Subclass

import fx_samepad
from fx_samepad import SamePadError, demo


def test_the_report_in_each_form():
    report = fx_samepad.explain(demo.build())
    assert report.summary() == "5 sites: 3 symmetric, 1 constant pad, 1 size-dependent pad."
    assert [row.name for row in report] == ["stem", "odd", "even", "wrapped", "head"]
    assert "n%2=0: (0,2), n%2=1: (1,1)" in str(report) and "<table>" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["sites"][2] == {
        **{"name": "even", "op": "conv2d", "was": "'same'", "becomes": "constant pad"},
        **{"kernel": [4, 4], "stride": [1, 1], "dilation": [1, 1], "padding": [1, 1]},
        **{"pads": "(0,1)", "holds_for": "every size", "reason": "uneven"},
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


@pytest.mark.parametrize("site", range(4))
@pytest.mark.parametrize("axis", [-1, -2])
def test_verify_finds_a_fault_at_one_residue_of_one_site(site, axis):
    model = strided()
    broken = fx_samepad.transform(model)
    broken[site].register_forward_pre_hook(
        lambda _, a: a[0].roll(1, axis) if a[0].size(axis) % 2 else None
    )
    with pytest.raises(SamePadError, match=r"at input shape \(1, 2, \d+, \d+\) the outputs differ"):
        fx_samepad.verify(model, broken, (torch.randn(1, 2, 32, 32),))


def test_verify_accepts_every_form_and_respects_guards():
    model, args = nn.Sequential(strided(), nn.Dropout()), (torch.randn(1, 2, 32, 48),)
    everywhere = fx_samepad.verify(model, fx_samepad.symbolic_trace(model), args)
    declared = fx_samepad.verify(model, fx_samepad.transform(model, specialize_for=args), args)
    assert (1, 2, 48, 64) in declared and set(declared) < set(everywhere)
    program = export(model.eval()[0][:1], args[0])
    assert len(fx_samepad.verify(program, fx_samepad.transform(program), args)) > 5


def test_verify_reports_a_frozen_size():
    model, args = strided(), (torch.randn(1, 2, 32, 32),)
    with pytest.raises(SamePadError, match="the rewritten model fails"):
        fx_samepad.verify(model, export(model, args[0], None).module(), args)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda m: fx_samepad.transform("model"), TypeError, "not str"),
        (lambda m: fx_samepad.transform(torch.jit.script(nn.ReLU())), TypeError, "scripted"),
        (lambda m: fx_samepad.transform(m, uneven="fast"), ValueError, "'pad', 'crop' or 'auto'"),
        (lambda m: fx_samepad.transform(m, specialize_for=images()[0]), TypeError, "tuple"),
        (lambda m: fx_samepad.explain(m, strikt=True), TypeError, "unknown option 'strikt'"),
        (lambda m: fx_samepad.SamePadPass(uneven=1), ValueError, "uneven"),
        (lambda m: fx_samepad.verify(m, m, images()[0]), TypeError, "tuple"),
        (lambda m: fx_samepad.verify(m, m, (torch.ones(3),)), SamePadError, "rejects the example"),
        (
            lambda m: fx_samepad.transform(m, specialize_for=(torch.ones(1, 5, 8, 8),)),
            SamePadError,
            "rejects",
        ),
        (lambda m: fx_samepad.symbolic_trace(m, specialize_for=()), SamePadError, "rejects"),
        (lambda m: fx_samepad.export_onnx(m, (images()[0],), dynamo=False), ValueError, "dynamo"),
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
