"""Checkpoints in torch's format from before 1.6 load on every torch, and run no code."""

import argparse
import os

import numpy as np
import pytest
import torch
from torch import nn

from fx_samepad.cli.checkpoint import dicts_in, read_checkpoint
from fx_samepad.cli.usage import UsageError


def saved(value, folder):
    torch.save(value, folder / "old.pth", _use_new_zipfile_serialization=False)
    return folder / "old.pth"


def test_tensors_come_as_they_were_saved(tmp_path):
    base = torch.randn(4, 6)
    state = {"view": base[1:, ::2].T, "base": nn.Parameter(base), "empty": torch.zeros(0, 2)}
    state |= {str(kind): base.to(kind) for kind in (torch.bfloat16, torch.int64, torch.bool)}
    extras = {"args": argparse.Namespace(lr=np.float64(0.1)), "history": np.arange(3)}
    read = read_checkpoint(saved({"state_dict": state} | extras, tmp_path))
    torch.testing.assert_close(read["state_dict"], state, atol=0, rtol=0)


def test_a_whole_module_gives_its_state_dict(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    (_, state), *_ = dicts_in(read_checkpoint(saved(model, tmp_path)))
    torch.testing.assert_close(state, model.state_dict())


def test_no_code_runs_and_a_cut_file_is_an_error(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = saved({"weight": torch.ones(9), "other": MakesAFolder()}, tmp_path)
    assert read_checkpoint(path)["weight"].sum() == 9 and not (tmp_path / "made").exists()
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UsageError, match="damaged"):
        read_checkpoint(path)
