"""Each test shows a fault of Tunix's models, or of Qwix. When one fails, drop our answer."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import qwix
from flax import nnx
from tunix.generate.mappings import MappingConfig
from tunix.models.gemma import model as gemma
from tunix.sft import utils

from maxtext_vllm.compat.qwix import rules as qwix_rules
from tests.helpers.models import TOKENS
from tests.helpers.tunix_models import tunix_model


def adapted_linear(**rule):
    provider = qwix.LoraProvider(rank=2, alpha=2.0, **rule)
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    return qwix.apply_lora_to_model(layer, provider, np.ones((1, 4), "f"), rngs=nnx.Rngs(0))


def test_qwix_accepts_a_rule_that_matches_nothing():
    layer = adapted_linear(module_path="absent")
    assert not nnx.state(layer, nnx.LoRAParam)
    assert qwix_rules.original_class(layer) is nnx.Linear is not type(layer)


def test_qwix_boxes_a_quantized_kernel_without_a_parameters_methods():
    layer = adapted_linear(weight_qtype="nf4")
    box = type(layer.kernel)
    source = inspect.getsource(box)
    assert "get_value" not in source
    assert "update_boxed(self.array" in source  # In `astype`, which this makes fail:
    with pytest.raises(ValueError, match="Unsupported type"):
        inspect.getmodule(box).flax_util.update_boxed(layer.kernel.array, value=layer.kernel.array)
    assert "nf4" not in str(nnx.state(layer))


def test_tunix_has_no_mapping_for_gemma():
    with pytest.raises(RuntimeError, match="mappings not available"):
        inspect.unwrap(MappingConfig.from_model)(tunix_model("gemma3"))


@pytest.mark.slow
def test_the_mapping_is_chosen_if_tunix_is_imported_later():
    script = """
from maxtext_vllm.compat.tunix.mappings import choose_mappings_with
choose_mappings_with(lambda model, theirs: {"to_hf_mappings": model})
from tunix.generate.mappings import MappingConfig
assert MappingConfig.build(model={"a": "b"}, backend="vllm_jax").to_hf_mappings == {"a": "b"}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def last_logits(model, padding=0):
    tokens = np.pad(TOKENS[:1, :12], ((0, 0), (padding, 0)))
    real = np.arange(tokens.shape[1])[None] >= padding
    inputs = utils.build_positions_from_mask(real), None, utils.make_causal_attn_mask(real)
    return np.asarray(nnx.jit(lambda model: model(tokens, *inputs)[0])(model))[0, -1]


def test_tunixs_llama_ignores_rope_theta():
    logits = [last_logits(tunix_model("llama3", rope_theta=theta)) for theta in (10, 1_000_000)]
    np.testing.assert_array_equal(*logits)


def test_left_padding_moves_the_window_of_tunixs_gemma(monkeypatch):
    monkeypatch.setattr(gemma, "_create_sliding_mask", inspect.unwrap(gemma._create_sliding_mask))
    model = tunix_model("gemma2", sliding_window_size=8)
    assert np.abs(last_logits(model) - last_logits(model, padding=3)).max() > 1e-2
