"""Wherever Ctrl-C strikes, it leaves no mode behind, and the model as it was."""

import gc
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import keepbit.torch as kb

ONES = torch.ones(4, 8)
# keepbit's own code, and PyTorch's that takes a mode off the stack and puts it back.
PLACES = (
    "keepbit/torch/_patching",
    "keepbit/torch/_private/autograd",
    "keepbit/torch/_private/modes",
    "contextlib",
    "torch/overrides",
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.attention = nn.AlphaDropout(), nn.MultiheadAttention(8, 1, 0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.drop(F.dropout(x, 0.5, self.training))


def sampled(model):
    with kb.mc_dropout(model, seed=1):
        model(ONES)


def attending(model):
    with kb.mc_dropout(model.attention, seed=1):
        model.attention(ONES, ONES, ONES)


def failing(model):
    try:
        model(None)
    except TypeError:
        return


def interrupted(run, model, moment):
    """The interrupt that was raised at that call or return, if there are so many. Python raises one there."""
    moments = itertools.count()

    def profile(frame, event, _):
        file = frame.f_code.co_filename.replace("\\", "/")
        is_moment = event in ("call", "c_return") and any(place in file for place in PLACES)
        # Python would swallow one in a generator that it is freeing.
        if is_moment and frame.f_code.co_name not in ("<genexpr>", "_callers") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        run(model)
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    assert next(moments) <= moment
    return None


@pytest.mark.parametrize(
    ("run", "training", "stride"),
    [
        (sampled, False, 1),
        (attending, False, 1),
        (lambda model: model(ONES), True, 1),
        (failing, True, 1),
        (lambda model: kb.coverage(model, ONES), False, 5),
    ],
    ids=["mc_dropout", "attention", "patch", "during an error", "coverage"],
)
def test_an_interrupt_at_any_moment(run, training, stride):
    def state():
        modules = [
            (id(type(m)), m.training, set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
        generator = training or torch.get_rng_state().numpy().tobytes()
        return modules, modes, id(model.calls), torch.is_grad_enabled(), generator

    model = kb.patch(Net()).train(training)
    run(model)
    gc.disable()
    try:
        with torch.no_grad():
            before = state()
            for moment in itertools.count(0, stride):
                interrupt = interrupted(run, model, moment)
                assert state() == before, moment  # while a notebook still holds the traceback
                if interrupt is None:
                    break
                del interrupt
                assert state() == before, moment
    finally:
        gc.enable()
    assert moment > 20


def test_an_interrupt_in_an_operator_leaves_both_kinds_of_gradient_on():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(ONES.clone().requires_grad_(), ONES)
        kb.masked_softmax(x)
        for moment in itertools.count():
            if interrupted(kb.masked_softmax, x, moment) is None:  # which frees the traceback too
                break
            y = x * 2
            assert y.requires_grad and forward_ad.unpack_dual(y).tangent is not None, moment
    assert moment > 5
