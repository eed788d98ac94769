import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from maxtext_vllm import load_model
from maxtext_vllm.backends.xla.rope import rotate
from maxtext_vllm.model.architecture import Rope
from maxtext_vllm.model.layers.parameters import weights
from tests.helpers import models
from tests.helpers.models import TOKENS, Fixture, assert_close, slow_unless


@pytest.mark.parametrize("name", models.FAMILIES + models.TRAINED)
def test_each_family_gives_transformers_logits(name):
    folder = Fixture(name).hf
    logits = load_model(folder, dtype="float32")(TOKENS)
    assert logits.dtype == jnp.float32
    assert_close(logits, models.reference_logits(folder), Fixture(name).tolerance)


LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
VARIANTS = {
    "llama 2": ("llama", {"num_key_value_heads": 4, "head_dim": 12}),
    "linear rope, old spelling": (
        "llama",
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "llama3 rope 8, old spelling": (
        "llama",
        {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"factor": 8.0}},
    ),
    "llama3 rope 32": (
        "llama",
        {"rope_parameters": LLAMA3 | {"factor": 32.0, "rope_theta": 500.0}},
    ),
    "yarn, old spelling": ("qwen2", {"rope_theta": 500.0, "rope_scaling": YARN}),
    "yarn with options": (
        "qwen3",
        {"rope_parameters": YARN | {"attention_factor": 1.3, "beta_fast": 8.0, "truncate": False}},
    ),
    "biases, tied, gelu": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "hidden_act": "gelu",
        },
    ),
    "mistral window, head 64": ("mistral", {"sliding_window": 8, "head_dim": 64}),
    "qwen window, head 80": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "head_dim": 80},
    ),
    "experts in some layers": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "mlp_only_layers": [0],
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_fields_that_change_the_maths(variant, tmp_path):
    model_type, fields = VARIANTS[variant]
    folder = models.random_model(tmp_path, model_type, **fields)
    assert_close(load_model(folder, dtype="float32")(TOKENS), models.reference_logits(folder))


def test_rope_angles_are_float32_in_a_bfloat16_model():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, 1, 128)), jnp.bfloat16)
    pairs = np.asarray(x, np.float64)[..., :64] + 1j * np.asarray(x, np.float64)[..., 64:]
    turned = pairs * np.exp(1j * 4095 * 1e4 ** (-np.arange(64) / 64))
    result = jax.jit(rotate, static_argnums=2)(x, np.array([4095]), Rope(1e4))
    assert result.dtype == jnp.bfloat16
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    np.testing.assert_allclose(np.asarray(result, np.float64), expected, rtol=2**-8, atol=1e-3)


def test_packed_sequences_do_not_see_each_other():
    model = Fixture("gemma2").load()
    tokens = np.hstack([TOKENS[:, :20], TOKENS[:, :28]])
    positions = np.tile(np.r_[:20, :28], (2, 1))
    logits = model(tokens, positions, np.tile(np.repeat([1, 2], [20, 28]), (2, 1)))
    expected = Fixture("gemma2").logits
    assert_close(logits, np.hstack([expected[:, :20], expected[:, :28]]))


@pytest.mark.parametrize("name", ["llama3.1", "qwen3", "gemma3"])
def test_the_tree_is_maxtexts_unscanned_one(name):
    fixture = Fixture(name, "unscanned")
    state = nnx.to_flat_state(nnx.state(fixture.load()))
    ours = {"/".join(path): (type(leaf).__name__, leaf.shape) for path, leaf in state}
    assert ours == {path: leaf for path, leaf in fixture.live_state.items() if "rngs" not in path}


def test_gradients_through_experts_are_torchs():
    import torch

    folder = Fixture("mixtral").hf
    loss = nnx.jit(nnx.grad(lambda model: (model(TOKENS) ** 2).mean()))
    ours = loss(load_model(folder, dtype="float32"))["decoder"]["layers_0"]["MoeBlock_0"]
    theirs = models.reference_model.__wrapped__(folder).requires_grad_(True)
    (theirs(torch.tensor(TOKENS).long()).logits ** 2).mean().backward()
    block = theirs.model.layers[0].mlp
    assert_close(ours["wo"][...], block.experts.down_proj.grad.numpy().swapaxes(1, 2), 1e-5)
    assert_close(ours["gate"]["kernel"][...], block.gate.weight.grad.numpy().T, 1e-5)


@pytest.mark.parametrize(
    "name", [slow_unless(n == "qwen3.5", n, n in models.UNLIKE) for n in models.FAMILIES]
)
def test_the_gradient_through_every_layer_is_torchs(name):
    import torch

    folder = Fixture(name).hf
    loss = nnx.jit(nnx.grad(lambda model: (model(TOKENS) ** 2).mean()))
    gradients = loss(load_model(folder, dtype="float32"))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    theirs = models.reference_model.__wrapped__(folder).requires_grad_(True)
    (theirs(torch.tensor(TOKENS).long(), use_cache=False).logits ** 2).mean().backward()
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    tolerance = Fixture(name).tolerance * np.abs(expected).max()
    assert_close(gradients["token_embedder"]["embedding"][...], expected, tolerance)


def test_a_mesh_shards_weights_by_their_logical_axes():
    mesh = jax.make_mesh((2, 2), ("fsdp", "tensor"), devices=jax.devices("cpu")[:4])
    fixture = Fixture("llama3.1")
    model = fixture.load(mesh=mesh)
    query = weights(model)["decoder/layers_0/self_attention/query/kernel"]
    assert query.logical_axes == ("embed_attn", "q_heads", "kv")
    assert query[...].addressable_shards[0].data.shape == (24, 2, 16)
    assert_close(model(TOKENS), fixture.logits)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], "batch, length"),
        ([[0.5]], "integers"),
        ([[256]], "vocabulary"),
        ([[-1]], "vocabulary"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        Fixture("llama3.1").load()(tokens)


def test_an_unknown_token_on_the_device_gives_nan_rather_than_another_tokens_logits():
    tokens = jnp.asarray(TOKENS).at[0, 0].set(256)
    assert np.isnan(Fixture("llama3.1").load()(tokens)[0]).all()
