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
    """Errors count against the largest gradient, as some (a key's bias) are nothing but rounding."""
    torch.testing.assert_close(
        actual[0], expected[0], rtol=0, atol=tolerance * expected[0].abs().max().item()
    )
    largest = max(gradient.abs().max().item() for gradient in expected[1])
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=tolerance * largest)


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
