"""A routine's loops and branches, from Numba's reading of its bytecode to LLVM's blocks.

Every operator and call is traced where it is met, and its result says what kind it is. So Numba's type
inference and lowering have nothing to add, and they would triple the time that this takes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite.ir import Constant, LiteralStructType, Undefined
from numba.core import compiler, compiler_lock, ir, ssa

from keepbit._cpu.simd.kinds import Kind, at_run_time, common_kind, kind_of, tuple_of
from keepbit._cpu.simd.values import BYTE_POINTER, I64, Pointer, Record, Value, as_value, builder

Meanings = dict[Any, Callable[..., Any]]  # of the functions and operators that a routine may use

lock = compiler_lock.global_compiler_lock


@functools.cache
def _blocks_of(function: Callable[..., Any]) -> dict[int, Any]:
    """By label, each after all that lead to it but round a loop. Each variable is assigned once."""
    blocks = ssa.reconstruct_ssa(compiler.run_frontend(function)).blocks
    unseen, finished = dict(blocks), []

    def visit(label: int) -> None:  # Numba's `topo_order` may put a join before one of its branches.
        for target in unseen.pop(label).terminator.get_targets():
            if target in unseen:
                visit(target)
        finished.append(label)

    visit(min(blocks))
    return {label: blocks[label] for label in reversed(finished)}


def _constant(value: Any) -> Any:
    """Floats are float64, whatever they meet."""
    if isinstance(value, tuple):
        return tuple_of(type(value), map(_constant, value))
    return as_value(value) if isinstance(value, float) else value


class _Range(NamedTuple):
    """A step that is known only when the kernel runs must be positive."""

    start: Any
    stop: Any
    step: Any = 1


class _Counter(NamedTuple):
    next: Pointer
    stop: Value
    step: Value
    is_before: Callable[[Value, Value], Value]

    @classmethod
    def over(cls, numbers: _Range) -> "_Counter":
        if not isinstance(numbers, _Range):
            raise TypeError(f"a routine loops over ranges only, and not over {type(numbers).__name__}")
        with builder().goto_entry_block():
            builder().position_at_start(builder().block)
            slot = Pointer(I64, builder().bitcast(builder().alloca(I64.llvm()), BYTE_POINTER))
        start, stop, step = (as_value(number).to(I64) for number in numbers)
        slot[0] = start
        counts_down = type(numbers.step) is int and numbers.step < 0
        return cls(slot, stop, step, operator.gt if counts_down else operator.lt)

    def advance(self) -> tuple[Value, Value]:
        """The next number, and whether it is within the range."""
        at = self.next[0]
        self.next[0] = at.map(functools.partial(builder().add, flags=["nsw"]), self.step)
        return at, self.is_before(at, self.stop)


class _Merge(NamedTuple):
    """A variable that several paths reach."""

    name: str
    sources: list[tuple[int, str | None]]  # the block that each comes from, and its variable there
    kind: Kind | None  # None if none has been assigned yet
    phis: list[Any]


class Body:
    """One tracing of a routine, into the function that is being built."""

    def __init__(
        self, function: Callable[..., Any], arguments: Any, meanings: Meanings, widened: dict[str, Kind]
    ) -> None:
        self.blocks, self.arguments = _blocks_of(function), arguments
        self.meanings, self.widened = meanings, widened
        self.starts = {label: builder().append_basic_block() for label in sorted(self.blocks)}
        self.ends: dict[int, Any] = {}  # a traced function may have added blocks
        self.variables: dict[str | None, Any] = {}
        self.merges: list[_Merge] = []
        self.returns: list[tuple[Any, Any]] = []

    def trace(self) -> Kind | None:
        """The result's kind. None if it has added to `widened`, and the routine must be traced anew."""
        builder().branch(self.starts[min(self.blocks)])
        for label, block in self.blocks.items():
            builder().position_at_end(self.starts[label])
            for statement in block.body:
                try:
                    self._run(statement)
                except Exception as error:
                    error.add_note(f"in the routine at {statement.loc.filename}:{statement.loc.line}")
                    raise
            self.ends[label] = builder().block
        kinds = [(merge, self._kind_at(merge)) for merge in self.merges]
        late = {merge.name: kind for merge, kind in kinds if kind is not None and kind != merge.kind}
        if late:
            self.widened.update(late)
            return None
        for merge in self.merges:
            self._connect(merge)
        return self._return()

    def _run(self, statement: Any) -> None:
        match statement:
            case ir.Assign(target=target, value=ir.Expr(op="phi") as phi):
                self._merge(target.name, phi)
            case ir.Assign(target=target, value=value):
                self.variables[target.name] = self._evaluate(value)
            case ir.SetItem(target=target, index=index, value=value):
                self._apply(operator.setitem, target, index, value)
            case ir.SetAttr(target=target, attr=name, value=value):
                self.meanings[setattr](self._evaluate(target), name, self._evaluate(value))
            case ir.Jump(target=label):
                builder().branch(self.starts[label])
            case ir.Branch(cond=condition, truebr=if_true, falsebr=if_false):
                (flag,) = self._apply(bool, condition).registers
                builder().cbranch(flag, self.starts[if_true], self.starts[if_false])
            case ir.Return(value=value):
                self.returns.append((builder().block, self._evaluate(value)))
            case _:
                raise TypeError(f"a routine cannot have the statement `{statement}`")

    def _evaluate(self, node: Any) -> Any:
        match node:
            case ir.Var(name=name):
                return self.variables[name]
            case ir.Const() | ir.Global() | ir.FreeVar():
                return _constant(node.value)
            case ir.Arg(index=index):
                return self.arguments[index]
        match node.op:
            case "binop" | "inplace_binop":
                return self._apply(node.fn, node.lhs, node.rhs)
            case "unary":
                return self._apply(node.fn, node.value)
            case "getitem":
                return self._apply(operator.getitem, node.value, node.index)
            case "call" if node.vararg is None and node.varkwarg is None:
                keywords = {name: self._evaluate(value) for name, value in node.kws}
                return self._meaning(self._evaluate(node.func))(*map(self._evaluate, node.args), **keywords)
            case "getattr":
                owner = self._evaluate(node.value)
                read = self.meanings[getattr] if isinstance(owner, Record) else getattr
                return _constant(read(owner, node.attr))
            case "build_tuple":
                return tuple(map(self._evaluate, node.items))
            case "exhaust_iter" if len(self._evaluate(node.value)) == node.count:
                return self._evaluate(node.value)
            case "static_getitem":
                return self._evaluate(node.value)[node.index]
            case "getiter":
                return _Counter.over(self._evaluate(node.value))
            case "iternext":
                return self._evaluate(node.value).advance()
            case "pair_first" | "pair_second":
                return self._evaluate(node.value)[node.op == "pair_second"]
            case "cast":
                return self._evaluate(node.value)
        raise TypeError(f"a routine cannot work out `{node}`")

    def _apply(self, function: Any, *operands: Any) -> Any:
        return self._meaning(function)(*map(self._evaluate, operands))

    def _meaning(self, function: Any) -> Callable[..., Any]:
        if function in self.meanings:
            return self.meanings[function]
        if function is range:
            return lambda *bounds: _Range(*bounds) if len(bounds) > 1 else _Range(0, *bounds)
        if isinstance(function, type) and issubclass(function, tuple):
            return lambda *items, **named: at_run_time(function(*items, **named))
        raise TypeError(f"a routine cannot call {function!r}, which is neither a routine nor traced")

    def _kind_at(self, merge: _Merge) -> Kind | None:
        """From the paths that have been traced."""
        kinds = [kind_of(self.variables[name]) for _, name in merge.sources if name in self.variables]
        kinds += [self.widened[merge.name]] if merge.name in self.widened else []
        return functools.reduce(common_kind, kinds) if kinds else None

    def _merge(self, name: str, phi: Any) -> None:
        names = [each.name if isinstance(each, ir.Var) else None for each in phi.incoming_values]
        merge = _Merge(name, list(zip(phi.incoming_blocks, names, strict=True)), None, [])
        if kind := self._kind_at(merge):
            merge = merge._replace(kind=kind, phis=[builder().phi(each) for each in kind.llvm_types()])
            self.variables[name] = kind.held_in(iter(merge.phis))
        self.merges.append(merge)

    def _connect(self, merge: _Merge) -> None:
        if (kind := merge.kind) is None:
            return
        for label, name in merge.sources:
            with builder().goto_block(self.ends[label]):
                registers = (
                    kind.registers_of(self.variables[name]) if name in self.variables else kind.undefined()
                )
            for phi, register in zip(merge.phis, registers, strict=True):
                phi.add_incoming(register, self.ends[label])

    def _return(self) -> Kind:
        """All its registers, in one structure."""
        kind = functools.reduce(common_kind, (kind_of(value) for _, value in self.returns))
        for block, value in self.returns:
            builder().position_at_end(block)
            whole = Constant(LiteralStructType(kind.llvm_types()), Undefined)
            for place, register in enumerate(kind.registers_of(value)):
                whole = builder().insert_value(whole, register, place)
            builder().ret(whole)
        return kind
