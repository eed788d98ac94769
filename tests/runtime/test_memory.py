"""What a step is allowed beside the weights and the KV cache."""

import jax
import jax.numpy as jnp
import numpy as np

from maxtext_vllm import initialize
from maxtext_vllm.backends.base import Backend
from maxtext_vllm.families import read_config
from maxtext_vllm.families.common.quantization import read_scheme
from maxtext_vllm.quant.coded import Layout
from maxtext_vllm.quant.scaled import ScaledMatrix
from maxtext_vllm.runtime.memory import working_bytes
from maxtext_vllm.runtime.model_runner import Limits, ModelRunner
from maxtext_vllm.sharding import serving_mesh
from maxtext_vllm.weights.huggingface.checkpoint import expected_layouts
from tests.helpers.published import SMALL
from tests.helpers.runners import serving_on


def test_room_is_left_for_a_matrix_that_xla_decodes():
    values = SMALL | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}
    config = read_config(values)
    settings = initialize(dtype="bfloat16")
    with serving_on(Backend("tpu")):
        runner = ModelRunner.build(config, serving_mesh(tensor=2), Limits(64, 4, 16), settings)
    runner.weights.update(runner.preparer.abstract(np.float32))
    with_floats = working_bytes(runner)
    layouts = expected_layouts(config, read_scheme(values))
    runner.weights.update(runner.preparer.abstract(np.float32, layouts))
    gate_and_up = SMALL["hidden_size"] * 2 * SMALL["intermediate_size"] // 2
    assert working_bytes(runner) - with_floats == gate_and_up * (4 + 2)


def test_on_a_tpu_4_bit_experts_are_decoded_one_at_a_time():
    coded = Layout("int4", 32, np.dtype("float32")).abstract((24, 96, 160))
    matrices = jax.eval_shape(ScaledMatrix.of, coded)
    x, sizes = jnp.zeros((8, 96), jnp.bfloat16), jnp.zeros(24, jnp.int32)
    program = jax.jit(Backend("tpu").scaled_grouped_matmul).trace(x, matrices, sizes)
    text = program.lower(lowering_platforms=("tpu",)).as_text()
    assert "<96x160xbf16>" in text and "<24x96x160x" not in text
