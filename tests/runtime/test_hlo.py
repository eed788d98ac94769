"""The count of round trips, on what XLA's GPU compiler really writes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from maxtext_vllm.runtime.compilation.hlo import host_round_trips
from tests.helpers.deviceless import compile_for

ARGUMENTS = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16), jax.ShapeDtypeStruct((), jnp.int32)


def square(x, n=None):
    return x @ x


def loop(x, n):
    return lax.fori_loop(0, n, lambda _, y: square(y), x)


def branch(x, n):
    return lax.cond(x[0, 0] > n, square, jnp.sin, x)


def repeat(count, function):
    return lambda x, n: lax.fori_loop(0, count, lambda _, y: function(y, n), x)


def called_twice(x, n):
    function = jax.jit(branch)
    return function(function(x, n), n)


def switch(x, n):
    return lax.switch(n, [square, branch, called_twice], x, n)


def misleading_names(x, n):
    with jax.named_scope("a while(x), body=%b conditional(y) is_host_transfer=true"):
        return square(x)


CASES = {
    "straight": (square, 0),
    "misleading names": (misleading_names, 0),
    "known trip count": (repeat(5, square), 0),
    "unknown trip count": (loop, 1),
    "branch": (branch, 1),
    "called twice": (called_twice, 2),
    "costliest branch": (switch, 3),
    "branch in nested loops": (repeat(3, repeat(5, branch)), 15),
    "unknown in known": (repeat(7, loop), 7),
    "branch in unknown": (lambda x, n: repeat(n, branch)(x, n), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_loops_and_branches_are_counted(case):
    function, expected = CASES[case]
    assert host_round_trips(compile_for("h100-1", function, *ARGUMENTS).as_text()) == expected


def test_callbacks_are_counted():
    def call_back(x, n):
        return jax.pure_callback(lambda y: y, ARGUMENTS[0], x)

    # JAX compiles a callback only for a device that is there.
    compiled = jax.jit(repeat(3, call_back)).lower(*ARGUMENTS).compile()
    assert host_round_trips(compiled.as_text()) == 3


def test_text_that_was_not_compiled_is_refused():
    with pytest.raises(ValueError, match="not compiled HLO"):
        host_round_trips(jax.jit(loop).lower(*ARGUMENTS).as_text())
