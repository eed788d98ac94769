"""Each reach into tokamax's attention is still needed. The kernels' tests show that it works."""

import inspect
import logging
import re

import jax
import jax.numpy as jnp
import pytest

from tests.helpers.deviceless import compile_for

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs absent devices")

SINKS = "sink"
FIRST_KEYS = "start|first|range|bound"


def parameters(function, pattern):
    return [name for name in inspect.signature(function).parameters if re.search(pattern, name)]


def test_the_public_function_takes_no_sinks_and_no_first_keys():
    import tokamax

    assert not parameters(tokamax.dot_product_attention, f"{SINKS}|{FIRST_KEYS}")


def test_splash_attention_takes_sinks_but_no_first_keys():
    from tokamax._src.ops.experimental.tpu.splash_attention import splash_attention_kernel

    assert parameters(splash_attention_kernel._splash_attention, SINKS)
    assert not parameters(splash_attention_kernel._splash_attention, FIRST_KEYS)


def test_a_soft_cap_turns_off_the_stable_softmax_whatever_the_type_of_the_values():
    from tokamax._src.ops.attention.base import needs_stable_softmax

    assert not needs_stable_softmax(jnp.float32, 50.0)


def test_a_shape_that_was_not_tuned_for_is_logged(caplog):
    import tokamax

    def attend(x):
        return tokamax.dot_product_attention(x, x, x, implementation="triton")

    with caplog.at_level(logging.WARNING):
        compile_for("a100-1", attend, jax.ShapeDtypeStruct((1, 64, 3, 16), jnp.bfloat16))
    assert "Autotuning" in caplog.text
