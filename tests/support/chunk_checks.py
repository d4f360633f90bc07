"""Comparing a model that runs in tiny chunks with itself."""

import torch

import fx_samepad
from fx_samepad.copying.copies import sandbox


@torch.no_grad()
def compared(model, *inputs, dim=-1, chunk_bytes=1, tolerance=1e-4):
    """Call the model and its chunked form on each input. Returns the last call's report."""
    lean = fx_samepad.chunked(sandbox(model), dim=dim, chunk_bytes=chunk_bytes)
    for x in inputs:
        results, written = [], []
        for form in (model, lean):
            torch.manual_seed(1)
            written.append(x.clone())
            results.append((form(written[-1]), torch.rand(()), form.state_dict()))
        limits = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
        torch.testing.assert_close((results[1], written[1]), (results[0], written[0]), **limits)
    return fx_samepad.explain_chunks(lean)


def assert_never_stops(model, *inputs, **options):
    report = compared(model, *inputs, **options)
    assert report.chunked_ops and not report.stops, report
