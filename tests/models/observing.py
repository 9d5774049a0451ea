"""Run a model, and see what it did."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def output(model, batch, seed=1):
    torch.manual_seed(seed)
    result = model(**batch)
    return result if isinstance(result, torch.Tensor) else result[0]


def loss_of(y):
    # Uneven weights, since a plain sum has no gradient through a final layer norm.
    return (y * torch.arange(y.numel()).cos().view(y.shape)).sum()


def step(model, batch, seed=1):
    """One forward and backward pass: the output, and each parameter's gradient."""
    model.zero_grad()
    y = output(model, batch, seed)
    loss_of(y).backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]
    assert any(gradient.any() for gradient in gradients)
    return y.detach(), gradients


def assert_same_step(actual, expected, tolerance=1e-5):
    """Each tensor's error counts against its own size.

    A key's bias has no gradient but rounding, so that counts against the gradient before it: its weight's.
    """
    largest, scale = max(gradient.abs().max().item() for gradient in expected[1]), 0.0
    for found, wanted in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
        size = wanted.abs().max().item()
        scale = scale if 0 < size < 1e-7 * largest and size < 1e-4 * scale else size
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * scale)


class _Draws(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "keepbit":
            self.counts["keepbit"] += 1
        elif "bernoulli" in operator.name() or "native_dropout" in operator.name():
            self.counts["torch"] += 1
        return operator(*args, **(kwargs or {}))


def masks_drawn(model, batch):
    """How many of each library's random operators one forward pass runs."""
    with _Draws() as draws:
        output(model, batch)
    return dict(draws.counts)


def saved_tensors(model, batch):
    """What a forward pass keeps for backward, once for each storage, without the parameters."""
    saved = {}

    def pack(tensor):
        saved.setdefault(tensor.untyped_storage().data_ptr(), tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output(model, batch)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return [tensor for address, tensor in saved.items() if address not in parameters]


def saved_bytes(model, batch):
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors(model, batch))
