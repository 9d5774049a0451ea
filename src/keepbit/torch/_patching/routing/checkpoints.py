"""Make a checkpoint's second run of its function drop exactly as the first did.

The second run happens in backward, after every `forward` has returned. A patched module inside the function
routes its own calls again, but nothing would route a bare `F.dropout`: it would draw PyTorch's mask, and
the gradient would belong to another mask than the output. So each call that keepbit is about to serve
looks for running checkpoints, and wraps the function that each will run again.
"""

from collections.abc import Callable
from typing import Any

from keepbit.torch._patching.routing.scopes import run_under
from keepbit.torch._private import stack
from keepbit.torch._private.autograd import may_run_again
from keepbit.torch._private.compiler import constant_when_traced


class _Replay:
    """Stands in for the function that a checkpoint runs again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.around: Any = None  # the router of the module that made the checkpoint
        self.inside: list[Any] = []  # those of the modules that the function called

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(router.has_ended() for router in self.inside):
            raise RuntimeError(
                "a checkpoint's recomputation cannot repeat its dropout, because an mc_dropout block began "
                "or ended, or unpatch was called, after the forward pass; call backward first"
            )
        if self.around is None:
            return self.function(*args, **kwargs)
        return run_under(self.around, self.function, args, kwargs)


def _replay_at(place: stack.Place) -> _Replay:
    if not isinstance(getattr(*place), _Replay):
        setattr(*place, _Replay(getattr(*place)))
    return getattr(*place)


def in_scope() -> tuple[list[stack.Place], str]:
    """Those that run in the innermost module's scope, or else why its call could not be routed again."""
    return stack.checkpoints_inside(run_under)


@constant_when_traced
def is_any_in_scope() -> bool:
    return any(in_scope())


def repeats_stock_run() -> bool:
    """Whether a checkpoint is running its function again, and keepbit served nothing in it the first time."""
    function = stack.function_run_again()
    return function is not None and not isinstance(function, _Replay)


def guard(router: Any) -> None:
    """Have every running checkpoint refuse to run again once the router's module drops in another way."""
    for place in stack.all_checkpoints():
        _replay_at(place).inside.append(router)


def follow(router: Any) -> bool:
    """Have every running checkpoint repeat the call in hand under `router`, or return False.

    Other libraries' checkpoints are autograd functions that keep their function where they please.
    """
    if not may_run_again():
        return True
    places, obstacle = in_scope()
    if obstacle:
        return False
    for place in places:
        _replay_at(place).around = router
    guard(router)
    return True
