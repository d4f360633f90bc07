"""A chunk is made late and elsewhere. No write, view or switch of mode may show that."""

import pytest
import torch
import torch.nn.functional as F
from checks import Apply
from chunk_checks import assert_never_stops, compared
from torch import nn

import fx_samepad


@torch.library.custom_op("chunk_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def with_conv(function):
    return Apply(function, conv=nn.Conv1d(2, 2, 3, padding=1), norm=nn.BatchNorm1d(2))


def read_then_written(m, x):
    y = m.conv(x)
    z = m.conv(y)
    y.relu_()
    y += z
    return y.contiguous() * y


def test_a_write_that_nothing_sees_does_not_stop_the_chunks():
    assert_never_stops(with_conv(read_then_written), torch.randn(2, 2, 20))


def to_the_input(m, x):
    y = m.conv(F.pad(x, (1, 1)))
    x.zero_()
    return y.sin()


def to_a_view(m, x):
    y = m.conv(x).sin()
    z = torch.cat([y, y], -1)
    y[..., 3:].neg_()
    return z + 1, m.conv(y)


def under_a_view(m, x):
    y = m.conv(x).sin()
    view = y[..., 1:]
    y.relu_()
    return view * 2


def through_a_dropout_that_is_off(m, x):
    y = m.conv(x).sin()
    F.dropout(y, 0.5, False).relu_()
    return y + 1


def by_index(m, x):
    y = m.conv(x).sin()
    z = m.conv(y)
    y[:, 0] = 1
    return y + z


def to_a_weight(m, x):
    y = m.conv(x.sin())
    m.conv.weight.mul_(2)
    return m.conv(y)


def to_running_statistics(m, x):
    y = F.batch_norm(m.conv(x), m.norm.running_mean, m.norm.running_var)
    return y.sin() + m.norm(x)


def by_a_custom_op(m, x):
    y = m.conv(x).sin()
    z = m.conv(y)
    double(y)
    return y + z


def by_an_operator_without_a_rule(m, x):
    y = m.conv(x).mul(9).long()
    z = y + 1
    y <<= 2
    return y + z


def past_a_view(m, x):
    return m.conv(x).sin()[..., 1:].as_strided((2, 9), (3, 7))


def under_autocast_in_part(m, x):
    y = m.conv(x.sin())
    with torch.autocast("cpu"):
        z = F.conv1d(x.round(), m.conv.weight.sign(), padding=1).abs()
    return m.conv(y) + z


@pytest.mark.parametrize(
    "function",
    [
        *(to_the_input, to_a_view, under_a_view, by_index, to_a_weight, to_running_statistics),
        *(
            by_a_custom_op,
            by_an_operator_without_a_rule,
            past_a_view,
            through_a_dropout_that_is_off,
            under_autocast_in_part,
        ),
    ],
)
def test_what_shows_happens_in_the_models_order(function):
    assert compared(with_conv(function), torch.randn(2, 2, 20), torch.randn(2, 2, 31)).chunked_ops


def tokens():
    return [torch.randn(1, 8 * rows, 4) for rows in (9, 12, 20)]


def from_tokens(m, x):
    return m.conv(x.transpose(1, 2).reshape(1, 4, -1, 8) / 2).relu()


def overwrite_if_contiguous(z):
    z.contiguous().mul_(2)
    return z + 1


@torch.no_grad()
@pytest.mark.parametrize("use", [lambda z: z + torch.randn_like(z), overwrite_if_contiguous])
@pytest.mark.parametrize("make", [from_tokens, lambda m, x: F.max_pool1d(x.mT, 2).sin()])
def test_a_draw_or_a_write_gets_real_strides_where_fake_ones_differ(make, use):
    model = Apply(lambda m, x: use(make(m, x)).sin().cos(), conv=nn.Conv2d(4, 4, 3))
    assert compared(model, *tokens(), dim=None, chunk_bytes=200).chunked_ops


@torch.no_grad()
def test_a_result_lies_as_the_models_does_at_batch_one():
    model = Apply(from_tokens, conv=nn.Conv2d(4, 4, 3))
    lean = fx_samepad.chunked(model, chunk_bytes=200)
    for x in tokens():
        torch.testing.assert_close(lean(x), model(x), check_stride=True)
        assert fx_samepad.explain_chunks(lean).chunked_ops


def test_a_change_of_shape_in_place_runs_whole():
    model = with_conv(lambda m, x: m.conv(x).sin().transpose_(0, 2).cos())
    assert "in place" in compared(model, torch.randn(2, 2, 20)).why_whole


@torch.no_grad()
def test_results_share_memory_as_the_models_do():
    model = with_conv(lambda m, x: (y := m.conv(x).sin(), y[..., 2:], x[..., 1:]))
    lean, x = fx_samepad.chunked(model, chunk_bytes=1), torch.randn(2, 2, 20)
    y, view, of_input = lean(x)
    assert fx_samepad.explain_chunks(lean).chunked_ops
    assert view.data_ptr() == y[..., 2:].data_ptr() and of_input.data_ptr() == x[..., 1:].data_ptr()
