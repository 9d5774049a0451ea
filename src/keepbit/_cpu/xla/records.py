"""What the handler reads: keepbit's own records, and the structs of XLA's `xla/ffi/api/c_api.h`.

Each field of those structs takes 8 bytes with its padding, so they can be read as records. Of an enum,
only the low half counts. Fields after the last one used are left out.
"""

from typing import NamedTuple

REGISTRY_SYMBOL = "keepbit_xla_registry"
MAX_CALL_BYTES = 512


class Request(NamedTuple):
    """A custom call's one attribute. It holds no address, so it means the same in any process."""

    kernel_key: int
    plan: tuple[int, ...]
    call: tuple[int, ...]  # all but the fields below, which the handler fills in
    call_bytes: int
    arrays: int  # the first arguments, which are passed by address; the others are (high, low) words
    argument_fields: tuple[int, ...]  # the place of each one in the call, in words
    result_fields: tuple[int, ...]


class Registry(NamedTuple):
    """The addresses that belong to this process."""

    run: int
    team: int
    newest_kernel: int
    unknown_kernel_message: int
    no_memory_message: int


class KnownKernel(NamedTuple):
    key: int
    address: int
    older: int  # the next of the list, or 0


ENUM_BITS = 0xFFFFFFFF
METADATA_EXTENSION = 1
API_VERSION = 0 | 3 << 32  # major and minor, as two C ints
RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 8, 9


class CallFrame(NamedTuple):
    struct_size: int
    extension: int
    api: int
    context: int
    stage: int
    arguments_struct_size: int
    arguments_extension: int
    argument_count: int
    argument_types: int
    arguments: int
    results_struct_size: int
    results_extension: int
    result_count: int
    result_types: int
    results: int
    attributes_struct_size: int
    attributes_extension: int
    attribute_count: int
    attribute_types: int
    attribute_names: int
    attributes: int


class Buffer(NamedTuple):
    struct_size: int
    extension: int
    dtype: int
    data: int


class ByteSpan(NamedTuple):
    data: int


class Extension(NamedTuple):
    struct_size: int
    kind: int
    next: int
    metadata: int  # only in a METADATA_EXTENSION


class Metadata(NamedTuple):
    struct_size: int
    version_struct_size: int
    version_extension: int
    version: int
    traits: int
    state_type: int


class Api(NamedTuple):
    struct_size: int
    extension: int
    version_struct_size: int
    version_extension: int
    version: int
    internal_api: int
    create_error: int


class ErrorArguments(NamedTuple):
    struct_size: int
    extension: int
    message: int
    code: int
