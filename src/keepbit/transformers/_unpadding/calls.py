"""One call of a model: whether it can do without its padding, and what its layers are then told."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import Cache

from keepbit.torch._functions.observers import report
from keepbit.torch._private.autograd import is_in_autograd_function, saved_tensor_hooks
from keepbit.torch._private.compiler import is_exporting, passes_to_compiler, runs_uncompiled
from keepbit.torch._private.dispatch import is_transformed
from keepbit.torch._private.modes import count_modes
from keepbit.torch._private.modules import global_forward_hooks, hooks_of
from keepbit.transformers._kinds import AROUND, Args, Kwargs, layers_of, parameters_of
from keepbit.transformers._mask_builder import can_read
from keepbit.transformers._tokens import Tokens
from keepbit.transformers._unpadding.layers import Batch, KeepsRows, Plan, fits, operands_of
from keepbit.transformers._unpadding.study import Study, obstacle_by_study, reads_padding

NO_PADDING = "the batch has no padding"
CACHE = "the call has a cache; use_cache=False makes none"
CHECKPOINTED = "a checkpoint lies between it and the model round it; use the model's own"
# One more call of a layer costs about as much as this many tokens: it reads the weights, or launches kernels.
_CALL_ON_CPU, _CALL_ELSEWHERE = 40, 4096
# By their modules.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "keepbit.", "torch.utils.module_tracker")


class Call:
    """It lasts as long as the call, and no checkpoint's replay needs it: that starts inside a layer."""

    def __init__(self, model: nn.Module, reason: str = "") -> None:
        self.model = model
        self.reason = reason  # why it runs padded
        self.falls_back: Tensor | None = None  # the same, where the compiler cannot branch on it
        self.zeroed: Tensor | None = None  # `(B, L)`: where its hidden states are to be zero
        self.batch: Batch | None = None
        self.study: Study | None = None
        self.checkpoint = _innermost_checkpoint()
        self.layer_reasons: list[str] = []
        self.projected: Tokens | None = None  # while the output embedding works on these
        self.keeps_states = False
        self.states: list[tuple[Tensor, Tensor]] = []  # a hidden state, and the same with zeros


class _Running(threading.local):
    def __init__(self) -> None:  # The compiler's guards fail on a default in the class.
        self.call: Call | None = None


RUNNING = _Running()


def _innermost_checkpoint() -> Any:
    """Each is an autograd function, or has saved-tensor hooks. The compiler traces one only once."""
    return None if is_dynamo_compiling() else (is_in_autograd_function(), saved_tensor_hooks())


def has_entered_checkpoint(call: Call) -> bool:
    """Its replay would come after the call, and so run padded."""
    return not is_dynamo_compiling() and call.checkpoint not in (None, _innermost_checkpoint())


def _has_cache(arguments: Kwargs) -> bool:
    return any(isinstance(value, Cache) for value in arguments.values())


def without_stray_cache(model: Any, given: Kwargs, args: Args, kwargs: Kwargs) -> Kwargs:
    """In training, a cache that the caller did not ask for is not made."""
    can_be_told = "use_cache" in parameters_of(type(model))[len(args) :]
    is_asked_for = "use_cache" in given or _has_cache(given)
    # With no cache and no mask, transformers would start to look for packed documents in the positions.
    may_be_packed = "position_ids" in given and "attention_mask" not in given
    is_stray = model.training and can_be_told and not (is_asked_for or may_be_packed)
    return kwargs | {"use_cache": False} if is_stray else kwargs


def obstacle_in_arguments(model: Any, given: Kwargs, outer: Call | None) -> str:
    """What can be told with no study."""
    mask = given.get("attention_mask")
    if is_exporting() or torch.jit.is_tracing() or is_transformed():
        return "the model is being exported or transformed"
    if mask is None:
        return NO_PADDING
    if _has_cache(given):
        return CACHE
    if not isinstance(mask, Tensor) or mask.ndim > 3 or not (is_dynamo_compiling() or can_read(mask)):
        return "attention_mask is no tensor of (batch, tokens)"
    if mask.numel() < 2 or (not is_dynamo_compiling() and mask.all()):
        return NO_PADDING
    for name in ("attentions", "router_logits", *(model._can_record_outputs or ())):
        flag = f"output_{name}"
        if name != "hidden_states" and given.get(flag, getattr(model.config, flag, False)):
            return f"the call has {flag}"
    inherited = "" if outer is None else outer.reason
    return "the model round this one was given no padding" if inherited == NO_PADDING else inherited


def _is_harmless(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_HARMLESS_HOOKS)


def _is_replaced(module: nn.Module) -> bool:
    """Whether it has a `forward` that no trial ran. Accelerate's only moves tensors."""
    return "forward" in module.__dict__ and "_hf_hook" not in module.__dict__


def _has_replaced_part(module: nn.Module) -> bool:
    """Its layers, and the models inside it, answer for themselves."""
    parts = [each for each in module.children() if AROUND not in each.__dict__]
    return any(_is_replaced(each) or _has_replaced_part(each) for each in parts)


def _obstacle_in_code(model: nn.Module) -> str:
    if not all(map(_is_harmless, global_forward_hooks())):
        return "a hook on every module would see its tokens rearranged"
    return "a replaced forward outside its layers may read padding" if _has_replaced_part(model) else ""


def start_call(model: Any, study: Study, given: Kwargs, outer: Call | None) -> Call:
    call = Call(model, obstacle_by_study(model, study, given) or _obstacle_in_code(model))
    if call.reason:
        return call
    mask = given["attention_mask"]
    real = mask.reshape(-1, mask.shape[-1]) != 0
    call.falls_back = inherited = None if outer is None else outer.falls_back
    if study.plans and study.gives_states:
        call.zeroed = ~real if inherited is None else ~real & ~inherited
        call.keeps_states = bool(given.get("output_hidden_states", model.config.output_hidden_states))
    reads = reads_padding(model, study, given, real)
    if is_dynamo_compiling():  # To run padded is to count every token in. Sizes of 0 and 1 cannot be traced.
        if reads is not None:
            call.falls_back = reads if inherited is None else reads | inherited
        real = real | (real.sum() < 2) | (False if call.falls_back is None else call.falls_back)
    elif reads is not None and reads:
        call.reason = "its pooler or its loss reads padding in this batch"
    elif not real.any():
        call.reason = "the batch is all padding"
    if not call.reason:
        call.batch, call.study = Batch(Tokens(real), _CALL_ON_CPU if real.is_cpu else _CALL_ELSEWHERE), study
    return call


def _with_zeros(call: Call, state: Any) -> Any:
    """Of a hidden state, or a tuple of them."""
    if type(state) is tuple:
        return tuple(_with_zeros(call, each) for each in state)
    if call.zeroed is None or not isinstance(state, Tensor) or state.shape[:-1] != call.zeroed.shape:
        return state
    for known, zeroed in call.states:
        if known is state:
            return zeroed
    call.states.append((state, state.masked_fill(call.zeroed.to(state.device)[..., None], 0)))
    return call.states[-1][1]


@runs_uncompiled
def finish_call(call: Call, output: Any) -> Any:
    """Say what happened, and clear what the embeddings and the last norm have left at the padding."""
    if not is_dynamo_compiling() and count_modes() and layers_of(call.model):
        reasons = call.layer_reasons or [call.reason or "no layer ran"]
        is_served = "" in reasons or call.reason == NO_PADDING
        reason = "; ".join(each for each in dict.fromkeys(reasons) if each)
        report(call.model, "unpad", 0.0, "keepbit" if is_served else "torch", reason)
    if call.zeroed is None or CACHE in call.layer_reasons:
        return output
    if type(output) is tuple:  # The pooled output comes between the last state and the tuple of all.
        return tuple(
            _with_zeros(call, each) if type(each) is tuple or not at else each
            for at, each in enumerate(output)
        )
    for name in ("last_hidden_state", "hidden_states") if isinstance(output, dict) else ():
        if name in output:
            output[name] = _with_zeros(call, output[name])
    return output


def _runs_unstudied_code(layer: nn.Module) -> bool:
    """The layer's own hooks lie outside its `forward`."""
    modules = list(layer.modules())
    hooks = [hook for each in modules[1:] for table in hooks_of(each) for hook in table.values()]
    return any(map(_is_replaced, modules)) or not all(map(_is_harmless, hooks))


@runs_uncompiled
def _choose_plan(call: Call, plans: tuple[Plan, ...], layer: nn.Module, operands: Kwargs) -> Plan | str:
    """Or why there is none."""
    assert call.batch is not None
    if _has_cache(operands):
        return CACHE
    plan = next((each for each in plans if fits(each, operands, *call.batch.tokens.shown.shape)), None)
    if plan is None:
        return f"no way was found to unpad {type(layer).__name__}{' with these arguments' if plans else ''}"
    if _runs_unstudied_code(layer):
        return "a hook or a replaced forward inside a layer would see its tokens rearranged"
    if is_dynamo_compiling():
        return plan if plan.route == "packed" else "groups of rows cannot be compiled"
    if has_entered_checkpoint(call):
        return "a checkpoint lies round a layer; use the model's own"
    return plan


@passes_to_compiler
def call_layer(name: str, layer: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Padded in, and padded out."""
    call = RUNNING.call
    if call is None or call.batch is None or call.study is None:
        return forward(*args, **kwargs)
    if "token_type_ids" in kwargs and "token_type_ids" not in parameters_of(type(call.model)):
        # It is a tokenizer's stray.
        kwargs = {key: value for key, value in kwargs.items() if key != "token_type_ids"}
    plan = _choose_plan(call, call.study.plans.get(name, ()), layer, operands_of(args, kwargs))
    call.layer_reasons.append(plan if isinstance(plan, str) else "")
    if isinstance(plan, str):
        return forward(*args, **kwargs)
    if call.keeps_states and args and call.falls_back is None:
        args = (_with_zeros(call, args[0]), *args[1:])  # so that the states lie on the gradient's path
    RUNNING.call = None  # Another library's wrapper may enter the layer twice.
    try:
        output = call.batch.run(plan, forward, args, kwargs)
    except KeepsRows:
        call.layer_reasons[-1] = f"{type(layer).__name__} holds something for each row of the batch"
        return forward(*args, **kwargs)
    finally:
        RUNNING.call = call
    if call.falls_back is None:
        state = output if isinstance(output, Tensor) else output[0]
        call.states = [*(call.states if call.keeps_states else ()), (state, state)]
    return output


def _before_logits(linear: nn.Module, args: Args) -> Args:
    """With `_after_logits`, the hooks that keep padding from the product with the vocabulary."""
    call = RUNNING.call
    if call is None or call.batch is None or call.study is None or not call.study.scores_tokens:
        return args
    is_alone = [len(table) for table in hooks_of(linear)] == [1, 1, 0, 0]
    is_padded = len(args) == 1 and args[0].shape[:-1] == call.batch.tokens.shown.shape
    if not (is_alone and is_padded) or has_entered_checkpoint(call):
        return args
    call.projected = call.batch.tokens
    return (call.projected.pack(args[0])[None],)


def _after_logits(linear: nn.Module, args: Args, logits: Tensor) -> Tensor:
    call = RUNNING.call
    if call is None or call.projected is None:
        return logits
    tokens, call.projected = call.projected, None
    return tokens.pad(logits[0])
