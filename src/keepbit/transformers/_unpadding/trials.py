"""Calls of a model's twin on one small batch.

A dependence is found by its gradient, which is exactly zero where there is none, however small the weights.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from keepbit.transformers._kinds import NAME, Args, Kwargs, layers_of, parameters_of
from keepbit.transformers._stock import REQUEST, STOCK
from keepbit.transformers._unpadding.layers import results_of
from keepbit.transformers._unpadding.twin import Watcher, twin_of

# A row for each way in which a pooler may come to read padding. "." is the padding token, and "?" and "$"
# are others that the mask hides: the highest and the end of text, since some poolers look for those.
ROWS = {"always": "x.", "first": "....xx.", "holes": "x...xx.", "empty": ".", "ids": "xxxx?$?"}
_LENGTHS = (7, 11, 13, 17, 19, 23)


class Record(NamedTuple):
    """A call of a layer."""

    name: str
    args: Args
    kwargs: Kwargs
    output: Any


def _floats_in(value: Any) -> list[Tensor]:
    if isinstance(value, (Mapping, tuple, list)):
        values = value.values() if isinstance(value, Mapping) else value
        return [tensor for each in values for tensor in _floats_in(each)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []


def _batch(model: Any) -> Kwargs:
    """Its length is a prime that is no size of any weight, so that it tells which axes hold tokens."""
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    length = next(each for each in _LENGTHS if each not in sizes)
    marks = torch.tensor([list(row.ljust(length, row[-1]).encode()) for row in ROWS.values()])
    config = model.config.get_text_config()
    ids = config.vocab_size // 4 + torch.arange(marks.numel()).view_as(marks) % 5
    batch = {"input_ids": ids, "attention_mask": (marks == ord("x")).long()}
    if "decoder_input_ids" in parameters_of(type(model)):
        batch["decoder_input_ids"] = ids[:, :3].clone()
    pad, end = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    for mark, token in {".": pad, "?": config.vocab_size - 1, "$": end}.items():
        ids[marks == ord(mark)] = token if isinstance(token, int) and 0 <= token < config.vocab_size else 0
    return {name: value.to(next(model.parameters()).device) for name, value in batch.items()}


class Trials:
    def __init__(self, model: Any, stocks: dict[int, str]) -> None:
        self.generator = torch.Generator().manual_seed(0)
        copies: dict[int, Any] = {}
        self.twin = twin_of(model, copies, self.generator)
        self.watcher, self.layers = Watcher(model, len(ROWS)), dict(layers_of(self.twin))
        self.inputs, self.parameters = _batch(model), parameters_of(type(model))
        self.real = self.inputs["attention_mask"].bool()
        self.taps: list[Tensor] = []
        self.records: list[Record] = []
        for module in model.modules():
            twin = copies[id(module)]
            if isinstance(twin, nn.Embedding):
                twin.register_forward_hook(self._tap)
            for _, layer in layers_of(twin) if isinstance(twin, PreTrainedModel) else ():
                layer.register_forward_hook(self._tap)
            if stock := stocks.get(id(module)):  # It serves the trials, so that no kernel need compile.
                twin.config._attn_implementation_internal, vars(twin)[STOCK] = NAME, stock
                twin.register_forward_pre_hook(lambda *_, stock=stock: setattr(REQUEST, "stock", stock))
            if isinstance(twin, PreTrainedModel):
                twin.config.use_cache, twin.config.output_hidden_states = False, True
        for name, layer in self.layers.items():
            layer.register_forward_pre_hook(lambda *_: self.watcher.watch(*self.real.shape))
            layer.register_forward_hook(functools.partial(self._record, name), with_kwargs=True)

    def is_of_tokens(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.real.shape

    def _tap(self, module: nn.Module, args: Args, output: Any) -> Any:
        """Add zeros, whose gradient shows where the result is read."""
        first, *rest = results_of(output)
        if not self.is_of_tokens(first):
            return output
        self.taps.append(torch.zeros_like(first, requires_grad=True))
        return first + self.taps[-1] if first is output else (first + self.taps[-1], *rest)

    def _record(self, name: str, layer: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        self.watcher.rest()
        kept = output.clone() if isinstance(output, Tensor) else output  # the model may write to it
        self.records.append(Record(name, args, kwargs, kept))

    def call(self, **extras: Any) -> Any:
        self.taps, self.records = [], []
        return self.twin(**self.inputs, **extras)

    def split(self, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The results that are for each token, and the others."""
        results = _floats_in(output)
        others = [each for each in results if not self.is_of_tokens(each)]
        return list(filter(self.is_of_tokens, results)), others

    def at_real_tokens(self, result: Tensor) -> Tensor:
        return result[self.real.to(result.device)]

    def reach(self, results: list[Tensor]) -> Tensor:
        """`(B, L)`: the tokens on which these results of the latest call depend."""
        results = [each for each in results if each.requires_grad]
        weights = [torch.randn(each.shape, generator=self.generator).to(each) for each in results]
        reached = torch.zeros_like(self.real)
        if results:
            options = {"retain_graph": True, "materialize_grads": True}
            for gradient in torch.autograd.grad(results, self.taps, weights, **options):
                reached |= (gradient != 0).flatten(2).any(2).to(reached.device)
        return reached

    def agree(self, actual: Tensor, expected: Tensor, digits: float) -> bool:
        """At the real tokens, in this share of their type's digits."""
        is_rounded = torch.get_float32_matmul_precision() != "highest"
        tolerance = max(torch.finfo(expected.dtype).eps, 2**-7 if is_rounded else 2**-23) ** digits
        actual, expected = (self.at_real_tokens(each).float() for each in (actual, expected))
        return bool((actual - expected).norm() <= tolerance * expected.norm())
