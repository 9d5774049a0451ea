"""`patch` and `unpatch`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel

import keepbit.torch
from keepbit._contract.scalars import check_flag
from keepbit.torch._patching.roles import Model, check_model
from keepbit.torch._private.compiler import is_exporting, passes_to_compiler, runs_uncompiled
from keepbit.torch._private.modules import hooks_of
from keepbit.transformers import _kinds as kinds
from keepbit.transformers._keywords import eager_functions
from keepbit.transformers._kinds import AROUND, NAME, Args, Kwargs
from keepbit.transformers._offsets import admit_offsets, check_arrival, has_offsets
from keepbit.transformers._register import register
from keepbit.transformers._stock import REQUEST, STOCK
from keepbit.transformers._unpadding import calls
from keepbit.transformers._unpadding.calls import RUNNING, Call
from keepbit.transformers._unpadding.study import Study, study, subject_of
from keepbit.transformers._unpadding.twin import MixesTokens


class _AroundLayer:
    def __init__(self, name: str) -> None:
        self.name = name

    @passes_to_compiler
    def __call__(self, layer: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return calls.call_layer(self.name, layer, forward, args, kwargs)

    def __reduce__(self) -> Any:
        return _AroundLayer, (self.name,)


class _AroundModel:
    """A pickle leaves the study out, since other code may open it. The first call makes it again."""

    def __init__(self, unpad: bool, studied: Study | None = None) -> None:
        register()
        self.unpad, self.study = unpad, studied
        # A replay has no model round it, and must run as the call did. So all later calls run padded.
        self.is_checkpointed = False

    def __reduce__(self) -> Any:
        return _AroundModel, (self.unpad,)

    def __deepcopy__(self, memo: Any) -> "_AroundModel":
        return _AroundModel(self.unpad, self.study)

    @passes_to_compiler
    def __call__(self, model: Any, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        outer, outer_stock = RUNNING.call, REQUEST.stock
        if outer is not None and outer.model is model:  # Another library's wrapper has entered it again.
            return forward(*args, **kwargs)
        call, stock, kwargs = self._start(model, outer, args, kwargs)
        try:
            RUNNING.call, REQUEST.stock = call, stock
            output = forward(*args, **kwargs)
        finally:
            RUNNING.call, REQUEST.stock = outer, outer_stock
        if has_offsets(kwargs) and _checks_offsets(model):
            check_arrival(model)
        return calls.finish_call(call, output) if self.unpad else output

    @runs_uncompiled
    def _start(
        self, model: Any, outer: Call | None, args: Args, kwargs: Kwargs
    ) -> tuple[Call, str | None, Kwargs]:
        given = kinds.by_name(model, args, kwargs)
        if has_offsets(kwargs) and _checks_offsets(model):
            kwargs = admit_offsets(model, given, kwargs)
        if not self.unpad:
            call = Call(model, "a model round this one is not unpadded")
            return call, _stock_for(model, given, must_match=False), kwargs
        kwargs = calls.without_stray_cache(model, given, args, kwargs)
        if outer is not None and calls.has_entered_checkpoint(outer):
            self.is_checkpointed = True
        reason = (
            calls.CHECKPOINTED if self.is_checkpointed else calls.obstacle_in_arguments(model, given, outer)
        )
        call = Call(model, reason) if reason else calls.start_call(model, self._studied(model), given, outer)
        # What is read at the padding is what the stock attention gives to a query that sees nothing.
        may_read = (
            call.reason not in ("", calls.NO_PADDING, calls.CACHE)
            or (call.reason == calls.CACHE and "labels" in given)
            or (call.falls_back is not None and model.__dict__.get(STOCK) == "eager")
            or (outer is not None and REQUEST.stock is not None)
        )
        return call, _stock_for(model, given, must_match=may_read), kwargs

    def _studied(self, model: nn.Module) -> Study:
        subject = subject_of(model)
        if self.study is None or self.study.subject != subject:
            if is_dynamo_compiling():
                return Study(subject, "the model has changed or been unpickled; patch it again to compile it")
            try:
                self.study = study(model, _stocks(model))
            except MixesTokens as error:
                self.study = Study(subject, f"padding may reach real tokens, through {error}")
            _mark_layers(model)
        return self.study


def _mark_layers(model: nn.Module) -> None:
    """With the names by which its latest study knows them."""
    for name, layer in kinds.layers_of(model):
        vars(layer)[AROUND] = _AroundLayer(name)
        for module in list(layer.modules())[1:]:  # It may wrap what used to be a layer.
            if isinstance(vars(module).get(AROUND), _AroundLayer):
                del vars(module)[AROUND]


def _checks_offsets(model: Any) -> bool:
    return model.config._attn_implementation in (NAME, "eager", "sdpa")  # FlashAttention reads them itself


def _stock_for(model: Any, given: Kwargs, must_match: bool) -> str | None:
    """The attention that serves this call, if it is not keepbit's."""
    stock = model.__dict__.get(STOCK)
    if given.get("output_attentions", model.config.output_attentions):
        return "eager"
    first = next((value for value in given.values() if isinstance(value, Tensor)), None)
    is_elsewhere = is_exporting() or torch.jit.is_tracing() or (first is not None and not first.is_cpu)
    return stock if is_elsewhere or must_match else None


def _models_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _stocks(model: nn.Module) -> dict[int, str]:
    """By id, the modules that have or can take the back end from `patch`, and the attention that they had."""
    stocks: dict[int, str] = {}
    for part in _models_in(model):
        stock = part.config._attn_implementation
        stock = vars(part).get(STOCK) if stock == NAME else stock
        modules = [each for each in part.modules() if vars(each).get("config") is part.config]
        # Stepping aside for "eager" takes knowing its function.
        is_clear = stock == "sdpa" or (
            stock == "eager" and all(len(eager_functions(type(each))) < 2 for each in modules)
        )
        # An indexer makes a dense mask, in the form that suits the implementation's name.
        has_indexer = "indexed_attention" in (getattr(part.config, "layer_types", None) or ())
        if is_clear and not (has_indexer or kinds.has_own_attention(type(part))):
            stocks |= dict.fromkeys(map(id, modules), stock)
    return stocks


def _study_or_refuse(model: nn.Module, stocks: dict[int, str]) -> Study:
    try:
        return study(model, stocks)
    except MixesTokens as error:
        raise ValueError(
            f"{type(model).__name__} cannot be unpadded: it mixes tokens outside attention, through {error}, "
            "so padding may reach its real tokens; patch it without unpad=True"
        ) from None


def _remove_unpadding(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get(AROUND), (_AroundModel, _AroundLayer)):
            del vars(module)[AROUND]
        for hooks in hooks_of(module):
            for key, hook in list(hooks.items()):
                if hook in (calls._before_logits, calls._after_logits):
                    del hooks[key]


def patch(model: Model, *, unpad: bool = False) -> Model:
    """Do `keepbit.torch.patch`, and give keepbit's attention to each Hugging Face model that can take it.

    It works in place, and returns the model, which may be any module that is or holds such models: a PEFT
    model, say, or a `SentenceTransformer`. Attention stays as it was off the CPU, and where a call asks
    for its weights.

    Args:
        unpad: Spend no time or memory on what `attention_mask` hides. Calls stay padded in and padded out,
            but hidden states are zero at the padding. A call that cannot be unpadded runs padded, and
            `keepbit.torch.coverage` says why. The latest `patch` sets this.

    Raises:
        ValueError: With `unpad`, if a model mixes tokens outside attention. It is then left as it was.
    """
    check_model(model)
    unpad = check_flag("unpad", unpad)
    if not (parts := _models_in(model)):
        raise ValueError(
            f"model is a {type(model).__name__} that holds no Hugging Face model; use keepbit.torch.patch"
        )
    register()
    stocks = _stocks(model)
    studies = {
        id(part): _study_or_refuse(part, stocks)
        for part in parts
        if unpad and "input_ids" in kinds.parameters_of(type(part))
    }

    keepbit.torch.patch(model)
    _remove_unpadding(model)
    for module in model.modules():
        if id(module) in stocks:
            vars(module)[STOCK] = stocks[id(module)]
            vars(module)["config"]._attn_implementation_internal = NAME
    for part in parts:
        studied = studies.get(id(part))
        vars(part)[AROUND] = _AroundModel(studied is not None, studied)
        if studied is not None:
            _mark_layers(part)
        projection = part.get_output_embeddings() if studied and studied.scores_tokens else None
        if isinstance(projection, nn.Linear) and calls._after_logits not in hooks_of(projection)[1].values():
            projection.register_forward_pre_hook(calls._before_logits)
            projection.register_forward_hook(calls._after_logits)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    keepbit.torch.unpatch(model)
    _remove_unpadding(model)
    for module in model.modules():
        stock = vars(module).pop(STOCK, None)
        if stock is not None and vars(module)["config"]._attn_implementation == NAME:
            vars(module)["config"]._attn_implementation_internal = stock
    return model
