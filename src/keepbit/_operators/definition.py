"""What an operator says of itself. Each front end interprets that with one adapter."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._contract.dropout import DropoutOptions
from keepbit._contract.kernel import Kernel
from keepbit._formulas.namespace import Named, Namespace

Needs = Collection[str]  # the operands whose gradients are wanted
Saves = tuple[Any, tuple[str, ...]]  # the options to run with, and the operands and results to keep


class Gradient(NamedTuple):
    """Backward as one call. It takes what was saved by name, and the gradients of the first results."""

    operator: Any
    options: Any
    incoming: tuple[str, ...]  # the operands that take those gradients
    found: dict[str, str]  # for each forward operand's gradient: a result of the call, or an incoming one
    renamed: dict[str, str] | None = None  # saved arrays that the call knows by another name

    def operand_names(self, saved: Iterable[str]) -> list[str]:
        """For the gradients, and then for each saved array."""
        return [*self.incoming, *((self.renamed or {}).get(name, name) for name in saved)]


class Definition(Kernel):
    """Checks, `saves` and `gradient` are traced and replayed, so they depend on their arguments alone."""

    options_type: type
    constant_results: tuple[str, ...] = ()  # those that have no derivative
    linear: tuple[str, ...] = ()  # the operands in which it is linear
    has_products = False  # it multiplies matrices, and `flops` counts that work

    def formula(self, xp: Namespace, options: Any, /, *args: Any, **operands: Any) -> Named:
        """The results in plain array operations, for wherever no kernel serves.

        In place of a seed it takes `keep`: the mask of `draw` as bools, or None if nothing is dropped. The
        front end packs that for a result `bits`.
        """
        raise NotImplementedError(f"{self.name} has no formula")

    def draw(self, options: Any) -> DropoutOptions | None:
        """The mask that the seed stands for."""
        return None

    def aligned(self, options: Any, operands: Named) -> Named:
        """A public call's operands, or their `ArrayInfo`s, with the axes of size 1 that kernels need."""
        return operands

    def flops(self, options: Any, operands: Named) -> int:
        return 0

    # Derivatives. Where a rule gives None, the front end differentiates the formula.

    def saves(self, options: Any, needs: Needs) -> Saves:
        return options, self.operands

    def gradient(self, options: Any, needs: Needs) -> Gradient | None:
        """Backward, where it is one call. PyTorch's eager route then prepares its launch."""
        return None

    def backward(self, xp: Namespace, options: Any, needs: Needs, saved: Named, grads: Named) -> Named | None:
        """The operands' gradients. The front end sums and casts each to its operand's shape and type."""
        if (gradient := self.gradient(options, needs)) is None:
            return None
        given = [*map(grads.get, self.results[: len(gradient.incoming)]), *saved.values()]
        pairs = zip(gradient.operand_names(saved), given, strict=True)
        known = {name: array for name, array in pairs if array is not None}
        known |= xp.run(gradient.operator, gradient.options, **known)
        return {name: known[source] for name, source in gradient.found.items() if name in needs}

    def tangent(self, xp: Namespace, options: Any, known: Named, tangents: Named) -> Named | None:
        """The results' tangents. `known` has what `saves` names, and if it is linear, all else too."""
        return None

    # Batches and pieces. The data is the first operand, and the others line up with its leading axes.

    is_batched = False  # if not, `vmap` runs it one example at a time
    unbatchable: tuple[str, ...] = ("seed", "bits")  # and so it does if one of these has the batch axis
    broadcasts: tuple[str, ...] = ()  # operands but the masks that may have size 1 along that axis

    def batched(self, options: Any, size: int) -> Any:
        """The options for data with a new leading axis, all along which the mask is the same."""
        return options

    def split_axes(self, options: Any, rank: int) -> Sequence[int] | None:
        """The axes along which devices can work apart. None leaves it to a compiler to split the formula."""
        return None

    def resized(self, options: Any, shape: Shape) -> Any:
        """The options for a piece of the data, whose operands broadcast to `shape`."""
        return options
