"""Numba's compiler, cut down to what routines need.

The stock contexts load all of NumPy's support, and the stock library optimises and assembles a function again
inside each caller. Together they would double the time of a first call.
"""

from collections.abc import Callable
from typing import Any

from numba.core import compiler, cpu, imputils, typed_passes, types, typing, untyped_passes
from numba.core.codegen import CodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.typing import builtins, collections
from numba.cpython import iterators, numbers, rangeobj, tupleobj  # noqa: F401 (importing registers them)

# Private registries, so that nothing here shows in a user's own Numba code.
declarations = typing.templates.Registry()
definitions = imputils.Registry("keepbit")


# Of Numba's own declarations, routines need those of ranges and tuples. Numba 0.61 keeps the former
# in another module than it shows them in.
_stock, _wanted = typing.templates.builtin_registry, (builtins.Range.__module__, collections.__name__)
declarations.functions += [template for template in _stock.functions if template.__module__ in _wanted]
declarations.attributes += [template for template in _stock.attributes if template.__module__ in _wanted]
declarations.globals += [entry for entry in _stock.globals if entry[0] is range]

operators: dict[Any, Any] = {}  # these replace Numba's own

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _TypingContext(typing.BaseContext):
    def init(self) -> None:
        self._signatures: dict[Any, Any] = {}

    def refresh(self) -> None:
        self.install_registry(declarations)

    def resolve_value_type(self, value: Any) -> Any:
        return (
            operators[value] if callable(value) and value in operators else super().resolve_value_type(value)
        )

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        function = operators.get(function, function)
        # Inference asks the same questions many times over.
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if key not in self._signatures:
            self._signatures[key] = super().resolve_function_type(function, arguments, keywords)
        return self._signatures[key]


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        self.install_registry(definitions)

    def post_lowering(self, module: Any, library: Any) -> None:
        """Link nothing: routines need no part of Numba's runtime."""


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("keepbit")
        for step in _PASSES:
            manager.add_pass(step, step.name())
        manager.finalize()
        return [manager]


class Unit(CodeLibrary):
    """One routine's IR, as Numba emits it, and the units that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(target_context.codegen(), name)
        self.callees: list[Any] = []
        self.module: Any = None
        self._reload_init: set[Any] = set()  # Numba 0.63 expects it of every library

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def add_ir_module(self, module: Any) -> None:
        self.module = module

    def finalize(self) -> None:
        self._finalized = True

    def get_function(self, name: str) -> Any:
        return self.module.get_global(name)

    def get_llvm_str(self) -> str:
        return str(self.module)

    get_asm_str = get_llvm_str


typing_context = _TypingContext()
target_context = _TargetContext(typing_context)


def compile_unit(function: Callable[..., Any], argument_types: tuple[types.Type, ...]) -> Any:
    """Return Numba's result, whose `library` is a `Unit`."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"
    unit = Unit(function.__name__)
    return compiler.compile_extra(
        typing_context, target_context, function, argument_types, None, flags, {}, unit, _Pipeline
    )
