"""The names of `_private`, for the files that do not import them from there yet."""

# ruff: noqa: F401
from keepbit.torch._private.autograd import (
    OneLevelFunction,
    below_autograd,
    forward_mode,
    forward_mode_is_enabled,
    has_saved_tensor_hooks,
    is_in_autograd_function,
    is_in_backward,
    may_run_again,
    one_transform_level,
    saved_tensor_hooks,
)
from keepbit.torch._private.collectives import broadcast, is_pending_collective
from keepbit.torch._private.compiler import (
    is_exporting,
    is_fx_symbolic_tracing,
    may_recompute_anything,
    passes_to_compiler,
    runs_uncompiled,
)
from keepbit.torch._private.dispatch import (
    NATIVE_LIBRARY,
    TRACER_TYPES,
    FunctionalTensor,
    are_bare,
    empty_on_cpu,
    is_autocasting,
    is_bare_call,
    is_traced,
    is_transformed,
    kind_check,
    overrides_operators,
    signatures_check,
)
from keepbit.torch._private.modes import has_function_modes, without_function_modes
from keepbit.torch._private.trees import register_tree, tree_leaves
