"""From a routine to an object file with one C function."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from keepbit._cpu.simd import numba_core, operators, target
from keepbit._cpu.simd.bridge import Caller, call_routine
from keepbit._cpu.simd.memory import record_at
from keepbit._cpu.simd.values import I64, Value, as_value, building

operators.install()


def _linked(entry: Caller) -> Any:
    module, units = llvm.parse_assembly(str(entry)), list(entry.callees)
    calls: Counter[str] = Counter()
    for unit in units:  # the list grows as callees are met
        calls[unit.name] += 1
        if calls[unit.name] == 1:
            units += unit.callees
    for unit in {unit.name: unit for unit in units}.values():
        text = unit.text
        # LLVM would inline it too, but only after optimising it, and would then optimise it again.
        if calls[unit.name] == 1 and not unit.has_own_frame:
            # In the text, since llvmlite 0.44's `add_function_attribute` marks the result instead.
            text = text.replace("\n{\n", " alwaysinline\n{\n")
        module.link_in(llvm.parse_assembly(text))
    return module


def optimised_module(routine: Callable[..., Any], name: str, parameters: Sequence[type], *fixed: Any) -> Any:
    """Each parameter is `int`, or the class of a record that it points to. `fixed` follows them."""
    with numba_core.lock:
        machine, entry_module = target.machine(), Caller()
        entry_module.triple, entry_module.data_layout = target.TRIPLE, str(machine.target_data)
        entry = ir.Function(entry_module, ir.FunctionType(I64.llvm(), [I64.llvm()] * len(parameters)), name)
        builder = ir.IRBuilder(entry.append_basic_block())
        with building(builder):
            numbers = [Value(I64, 1, [argument]) for argument in entry.args]
            arguments = [
                number if kind is int else record_at(kind, number)
                for kind, number in zip(parameters, numbers, strict=True)
            ]
            result = call_routine(routine, [*arguments, *fixed])
            builder.ret(as_value(0 if result is None else result).to(I64).registers[0])
        module = _linked(entry_module)
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name != name:
                symbol.linkage = "internal"
        module.verify()
        # The vectors and the unrolling are written out already; LLVM's own would only add code.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module


def compile_object(routine: Callable[..., Any], name: str, parameters: Sequence[type], *fixed: Any) -> bytes:
    object_code: bytes = target.machine().emit_object(optimised_module(routine, name, parameters, *fixed))
    return object_code
