"""NumPy arrays that are stored in unusual ways, or broadcast."""

import tracemalloc

import numpy as np
import pytest

import keepbit
from tests import cases, reference
from tests.cases import Array
from tests.cases.attention import DROP, attention_case
from tests.operators.writers import OPERATORS, assert_same_result, operands


def byte_swapped(array, folder):
    return array.astype(array.dtype.newbyteorder()) if array.dtype.name != "bfloat16" else array.copy()


def unaligned(array, folder):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def record_field(array, folder):
    """Its strides are no multiple of its item size."""
    records = np.zeros(array.shape, [("flag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def memory_mapped(array, folder):
    mapped = np.memmap(folder / str(len(list(folder.iterdir()))), array.dtype, "w+", shape=array.shape)
    mapped[...] = array
    return mapped


def read_only(array, folder):
    return np.memmap(memory_mapped(array, folder).filename, array.dtype, "r", shape=array.shape)


each_storage = pytest.mark.parametrize(
    "store", [byte_swapped, unaligned, record_field, memory_mapped, read_only]
)


@each_storage
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_unusual_storage(rng, tmp_path, store, dtype):
    arrays = operands(rng, (9, 37), dtype)
    stored = [store(array, tmp_path) for array in arrays]
    for name, operator in OPERATORS.items():
        expected = operator(*arrays)
        assert_same_result(name, operator(*stored), expected)
        if store is not read_only:
            assert_same_result(name, operator(*arrays, out=store(arrays[0], tmp_path)), expected)
            x = store(arrays[0], tmp_path)
            assert_same_result(name, operator(x, arrays[1], out=x), expected)


@each_storage
def test_unusual_storage_of_masks_and_of_attentions_arrays(tmp_path, store):
    masks = {
        "where": Array((2, 1, 9, 37), "int32", fill="flags"),
        "lengths": Array((2,), "int16", fill=range(20, 37)),
        "bias": Array((9, 37), "float64"),
    }
    arguments = attention_case(9, 37, **masks, **DROP).arguments()
    stored = {name: store(v, tmp_path) if isinstance(v, np.ndarray) else v for name, v in arguments.items()}
    out = keepbit.attention(**stored)
    cases.check_attention(out, arguments)
    dy = cases.output_gradient(out)
    gradients = keepbit.attention_backward(store(dy, tmp_path), **stored, return_dbias=True)
    cases.check_attention_backward(gradients, dy, arguments)

    x = np.zeros((2, 2, 9, 37), np.float32)
    y = keepbit.masked_softmax(x, **{name: stored[name] for name in masks})
    cases.check_softmax(y, {"x": x, **{name: arguments[name] for name in masks}})


def test_a_broadcast_argument_is_never_expanded(set_threads):
    set_threads(2)
    shape = (64, 256, 256)
    out = np.empty(shape, np.float32)

    def spread(value, dtype):
        return np.broadcast_to(np.full(256, value, dtype), shape)

    x, swapped, where = (
        spread(1, "float32"),
        spread(1, np.dtype("float32").newbyteorder()),
        spread(1, "int64"),
    )
    for call in [
        lambda: keepbit.dropout_add(x, swapped, 0.1, bias=spread(1, "float16"), seed=1, out=out),
        lambda: keepbit.apply_mask(x, spread(True, "bool"), 0.1, out=out),
        lambda: keepbit.masked_softmax(x, where, bias=swapped, out=out),
        lambda: keepbit.masked_softmax(x, where, axis=1, bias=spread(1, "float64"), out=out),
        lambda: keepbit.masked_softmax_backward(x, x, out=out),
    ]:
        call()  # compiles
        tracemalloc.start()
        call()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < out.size // 2  # a mask's bits fit, and a byte for each element does not
