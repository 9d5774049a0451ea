"""The handler. It fills in a call from XLA's buffers, and hands it to the runner."""

from keepbit._cpu.records import field_offset, size_of
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.memory import address, copy_bytes, on_stack, pointer, record_at, record_on_stack
from keepbit._cpu.simd.system import call_c, provided
from keepbit._cpu.simd.values import I64, Pointer
from keepbit._cpu.xla import records as xla

_CALL_WORDS = xla.MAX_CALL_BYTES // 8
_ERROR_BYTES = size_of(xla.ErrorArguments)
_VERSION_BYTES = field_offset(xla.Metadata, "traits") - field_offset(xla.Metadata, "version_struct_size")


@routine
def _answer_metadata_query(frame: xla.CallFrame) -> bool:
    """XLA calls a handler once when it is registered, only to ask which API it speaks."""
    if frame.extension == 0:
        return False
    extension = record_at(xla.Extension, frame.extension)
    if extension.kind & xla.ENUM_BITS != xla.METADATA_EXTENSION:
        return False
    metadata = record_at(xla.Metadata, extension.metadata)
    metadata.version_struct_size, metadata.version_extension = _VERSION_BYTES, 0
    metadata.version, metadata.traits, metadata.state_type = xla.API_VERSION, 0, 0
    return True


@routine
def _error(frame: xla.CallFrame, code: int, message: int) -> int:
    error = record_on_stack(xla.ErrorArguments)
    error.struct_size, error.extension, error.message, error.code = _ERROR_BYTES, 0, message, code
    return call_c(record_at(xla.Api, frame.api).create_error, error)


@routine
def _find_kernel(registry: xla.Registry, key: int) -> int:
    place = registry.newest_kernel
    while place != 0:
        known = record_at(xla.KnownKernel, place)
        if known.key == key:
            return known.address
        place = known.older
    return 0


@routine
def _data(buffers: int, number: int) -> int:
    return record_at(xla.Buffer, pointer(I64, buffers)[number]).data


@routine
def _fill_call(call: Pointer, request: xla.Request, frame: xla.CallFrame) -> None:
    copy_bytes(call, request.call, request.call_bytes)
    for number in range(frame.argument_count):
        value = _data(frame.arguments, number)
        if number >= request.arrays:
            swapped = pointer(I64, value)[0]  # the high word comes first
            value = swapped << 32 | swapped >> 32 & 0xFFFFFFFF
        call[request.argument_fields[number]] = value
    for number in range(frame.result_count):
        call[request.result_fields[number]] = _data(frame.results, number)


@routine
def handle(frame: xla.CallFrame) -> int:
    """An `XLA_FFI_Handler`. It returns 0, or an error that XLA raises."""
    if _answer_metadata_query(frame):
        return 0
    registry = record_at(xla.Registry, provided(xla.REGISTRY_SYMBOL))
    request = record_at(xla.Request, record_at(xla.ByteSpan, pointer(I64, frame.attributes)[0]).data)
    kernel = _find_kernel(registry, request.kernel_key)
    if kernel == 0:
        return _error(frame, xla.FAILED_PRECONDITION, registry.unknown_kernel_message)
    call = on_stack(I64, _CALL_WORDS)
    _fill_call(call, request, frame)
    if call_c(registry.run, kernel, address(request.plan), address(call), registry.team) != 0:
        return _error(frame, xla.RESOURCE_EXHAUSTED, registry.no_memory_message)
    return 0
