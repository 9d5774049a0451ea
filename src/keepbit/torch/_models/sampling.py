"""`mc_dropout`."""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType

from torch import nn

from keepbit.torch._models.forward import install
from keepbit.torch._models.patching import Model, check_model, modules_that_may_drop
from keepbit.torch._models.routing import Sampling

_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ATTENTION_CLASS = re.compile("attention|attn", re.IGNORECASE)
_ATTENTION_CALLS = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
# Names that show a use of `self.training` for something other than dropout.
_OTHER_USE = re.compile(
    r"^rand|bernoulli|uniform|^normal_?$|noise|jitter|layer_?drop|drop_?layer|drop_?path|stochastic"
    r"|batch_?norm|running_",
    re.IGNORECASE,
)


def _methods_that_read_training(kind: type[nn.Module]) -> list[FunctionType]:
    """The class's methods that look at the flag, apart from those that it inherits from PyTorch."""
    own_classes = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    members = (member for base in own_classes for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [
        method for method in methods if inspect.isfunction(method) and "training" in method.__code__.co_names
    ]


def _calls_keepbit(method: FunctionType) -> bool:
    values = (method.__globals__.get(name) for name in method.__code__.co_names)
    homes = (
        value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        for value in values
        if isinstance(value, (ModuleType, FunctionType))
    )
    return any(home.partition(".")[0] == "keepbit" for home in homes)


def _sampling_for(module: nn.Module, drawn: list[bool]) -> Sampling:
    """Decide whether the module must believe that it is training.

    The router turns on most dropout at the call. That cannot work for attention, which passes
    `dropout_p=0.0` in eval, nor for dropout that goes through no function of PyTorch's. Any other module
    keeps its flag, which may also switch on layer dropping, noise or an extra output.
    """
    if isinstance(module, _DROPOUT_LAYERS):
        return Sampling(drawn, needs_training=True, draws_unseen=module.p > 0)
    if isinstance(module, nn.RNNBase):
        return Sampling(drawn, needs_training=True, draws_unseen=module.dropout > 0 and module.num_layers > 1)
    methods = _methods_that_read_training(type(module))
    names = {name for method in methods for name in method.__code__.co_names}
    if not methods or any(_OTHER_USE.search(name) for name in names):
        return Sampling(drawn, needs_training=False, draws_unseen=False)
    calls_keepbit = any(_calls_keepbit(method) for method in methods)
    is_attention = bool(names & _ATTENTION_CALLS or _ATTENTION_CLASS.search(type(module).__name__))
    return Sampling(drawn, needs_training=is_attention or calls_keepbit, draws_unseen=calls_keepbit)


@contextmanager
def mc_dropout(model: Model) -> Iterator[Model]:
    """Turn on the dropout of a model in eval mode, for Monte Carlo estimates of its uncertainty.

    Inside the block every call draws new masks, whether or not the model is patched, under `no_grad` too,
    and even if something calls `model.eval()`. Batch norm and layer dropping stay off. Leaving the block
    restores the model, and warns if no mask was drawn.
    """
    check_model(model)
    drawn = [False]
    wanted = [(module, _sampling_for(module, drawn)) for module in modules_that_may_drop(model)]
    before = []
    for module, sampling in wanted:
        forward = install(module)
        before.append((forward, forward.sampling))
        forward.sampling = sampling
    try:
        yield model
    finally:
        for forward, enclosing in before:
            if enclosing is not None and drawn[0]:
                enclosing.note_mask()
            forward.sampling = enclosing
            forward.remove_if_idle()
    if not drawn[0]:
        warnings.warn(
            "mc_dropout drew no mask, so every call gave the same result: the model was not called, or has "
            "no dropout with p above 0 within reach; keepbit.torch.coverage lists its dropout",
            stacklevel=3,
        )
