"""What a program holds on each platform, and the FFI handler's life outside one call."""

import ctypes
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import keepbit
import keepbit.jax as kb
from keepbit._contract.dropout import DropoutOptions, check_mask_box
from keepbit._cpu import records
from keepbit._cpu.dropout.launch import keep_mask
from keepbit._cpu.program import Launch
from keepbit._cpu.schedule import AnyPlan, schedule
from keepbit._cpu.threads.teams import default_team
from keepbit._cpu.xla import launch
from keepbit._cpu.xla.records import Registry
from keepbit.jax._launch import custom_call
from tests import reference
from tests.jax_ops.support import assert_close, assert_equal, normal


def every_kernel(arrays, key):
    def forward(q, k, v):
        out = kb.dot_product_attention(q, k, v, dropout_rate=0.1, dropout_rng=key)
        return kb.masked_softmax(kb.dropout(out, 0.1, seed=key))

    y, backward = jax.vjp(forward, *arrays)
    return backward(y)


def lowered_for(platform):
    traced = jax.jit(every_kernel).trace([normal(2, 8, 3, 4)] * 3, jax.random.key(0))
    return traced.lower(lowering_platforms=(platform,))


def test_the_cpu_calls_kernels_with_no_callback_and_no_copy():
    program = lowered_for("cpu").compile().as_text()
    assert program.count('custom_call_target="keepbit"') == program.count("custom_call_target") == 6
    assert " copy(" not in program and " transpose(" not in program


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_plain_32_bit_operators(platform):
    program = lowered_for(platform).as_text()
    assert "custom_call" not in program and "ui64" not in program


@pytest.mark.parametrize(
    "operator",
    [
        lambda x, where: kb.masked_softmax(x, where),
        lambda x, where: kb.attention(x[:, :4], x[:, :4], x[:, :4], where),
    ],
    ids=["softmax", "attention"],
)
def test_the_kernels_read_a_bitmask_packed(operator):
    x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    where = jax.eval_shape(lambda x: kb.BitMask.from_bool(x > 0), x)
    gradient = jax.jit(jax.grad(lambda x, where: operator(x, where).sum()))
    program = gradient.lower(x, where).as_text()
    assert f"tensor<{where.nbytes}xui8>" in program and "1024xi1>" not in program


def test_export_with_symbolic_sizes():
    def function(x):
        out = kb.dot_product_attention(x, x, x, is_causal=True, dropout_rate=0.2, dropout_rng=1)
        where = kb.BitMask.from_bool(np.array([True, True, False]))
        options = {"starts": 1, "softcap": 2.0, "sinks": x.sum((0, 2, 3)), "return_lse": True}
        out, lse = kb.attention(out, x, x, where, **options)
        return kb.masked_softmax(kb.dropout(out, 0.1, seed=2), axis=1, lengths=3), lse

    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 3, 4"), "float32")
    x = normal(2, 5, 3, 4)
    assert_close(jax.export.export(jax.jit(function))(any_size).call(x), jax.jit(function)(x))


def test_a_lack_of_scratch_memory_is_an_xla_error():
    program, call = keep_mask(DropoutOptions(check_mask_box((8,), (), None), 0.0), 1)
    too_large = schedule([1], own_bytes=0)._replace(shared_bytes=2**60)  # past the planner's own check
    greedy = program._replace(plan=records.pack(AnyPlan(too_large)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*scratch memory"):
        jax.block_until_ready(
            custom_call(Launch(greedy, call), {}, {"bits": jax.ShapeDtypeStruct((1,), "uint8")})
        )


def test_compiled_programs_read_the_team_that_set_num_threads_writes(monkeypatch):
    monkeypatch.setattr("keepbit._cpu.threads.teams.chosen", None)
    x = normal(300_000)
    drop = jax.jit(lambda x: kb.dropout(x, 0.1, seed=1))
    expected = drop(x).block_until_ready()
    team = ctypes.c_int64.from_address(launch._registry() + records.field_offset(Registry, "team")).value
    try:
        for threads in (1, 3):
            keepbit.set_num_threads(threads)
            assert ctypes.c_int64.from_address(team).value == threads
            assert_equal(drop(x), expected)
    finally:
        monkeypatch.undo()
        default_team.cache_clear()
        default_team()


def test_calls_from_many_threads():
    x = normal(200_000)
    drop = jax.jit(lambda seed: kb.dropout(x, 0.5, seed=seed))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: np.asarray(drop(seed)), range(8)))
    for seed, y in enumerate(results):
        assert_equal(y, keepbit.dropout(np.asarray(x), 0.5, seed=seed))


ANOTHER_PROCESS = """
import pickle, sys
import jax, jax.monitoring, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load
import keepbit.jax as kb

assert not {"torch", "flax"} & sys.modules.keys()
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
x = np.ones(40, np.float32)
print(np.asarray(jax.jit(lambda x: kb.dropout(x, 0.5, seed=3))(x)).tobytes().hex())
print("/jax/compilation_cache/cache_hits" in events)
try:
    with open(sys.argv[2], "rb") as file:
        deserialize_and_load(*pickle.load(file), execution_devices=jax.devices()[:1])(x).block_until_ready()
except jax.errors.JaxRuntimeError as error:
    print(error)
"""


def test_executables_from_another_process_follow_no_stale_address(tmp_path):
    softmax = jax.jit(kb.masked_softmax).lower(jnp.ones(40)).compile()
    (tmp_path / "softmax").write_bytes(pickle.dumps(serialize_executable.serialize(softmax)))
    command = [sys.executable, "-c", ANOTHER_PROCESS, tmp_path / "cache", tmp_path / "softmax"]
    for from_the_cache in (False, True):
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        dropped, hit, error = output.splitlines()[:3]
        assert dropped == reference.dropout(np.ones(40, np.float32), 0.5, seed=3).tobytes().hex()
        assert hit == str(from_the_cache)
        assert "a kernel that this process has not loaded" in error
