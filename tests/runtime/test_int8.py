"""8-bit weights and cache, on every back end that runs here."""

import numpy as np
import pytest
from flax import nnx

from maxtext_vllm import MaxTextRollout, initialize, load_model
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.sharding import serving_mesh
from tests.helpers import models, rl
from tests.helpers.models import TOKENS, Fixture, assert_close
from tests.helpers.runners import in_two_chunks, runner_for


def logits_with_rounded_weights(folder, kind):
    """transformers, with a scale for each row of each matrix that is multiplied by."""
    import torch

    model = models.reference_model.__wrapped__(folder)
    for name, weight in model.named_parameters():
        table = "embed_tokens" in name and not model.config.tie_word_embeddings
        if weight.ndim == 1 or table or name.endswith("gate.weight"):
            continue
        largest = weight.abs().amax(-1, keepdim=True)
        if kind == "int8":
            weight.copy_((weight / (largest / 127)).round() * (largest / 127))
        elif ".layers." in name:
            codes = (weight / (largest / 448)).to(torch.float8_e4m3fn)
            weight.copy_(codes.float() * (largest / 448))
    return model(torch.tensor(TOKENS).long()).logits.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
@pytest.mark.parametrize("tensor", [1, 4], ids=["CPU kernel", "XLA on 4 shards"])
def test_weights_are_rounded_to_a_scale_for_each_output(name, tensor, kind):
    folder, mesh = Fixture(name).hf, serving_mesh(tensor=tensor)
    runner = runner_for(folder, mesh=mesh, quantization=kind)
    assert_close(in_two_chunks(runner), logits_with_rounded_weights(folder, kind))
    assert runner.weights.nbytes < 0.5 * runner_for(folder, mesh=mesh).weights.nbytes


def test_the_cache_is_a_third_the_size_and_alike_on_both_back_ends(monkeypatch):
    folder, results = Fixture("llama3.1").hf, []
    for kernels in "10":
        monkeypatch.setenv("MAXTEXT_VLLM_CPU_KERNELS", kernels)
        runner = runner_for(folder, quantize_kvcache=True)
        assert runner.kv_cache.page_bytes * 16 == runner_for(folder).kv_cache.page_bytes * 5
        results.append(in_two_chunks(runner) - models.reference_logits(folder))
    native, xla = results
    assert 0 < native.std() < 0.03
    assert np.median(np.abs(native - xla)) < 1e-5  # A value at a tie may round either way.


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_sync_quantizes_as_a_load_does(kind):
    folder = Fixture("qwen3").hf
    actor = rl.actor_of(folder)
    rl.perturb(actor)
    config = initialize(quantization=kind)
    rollout = MaxTextRollout(actor, None, None, rl.rollout_config(temperature=1.0), config=config)
    rollout.update_params(nnx.state(load_model(folder)))
    logits = logits_with_rounded_weights(folder, kind)
    logps = models.log_softmax(logits)[0, range(47), TOKENS[0, 1:]]
    assert_close(rollout.get_per_token_logps(TOKENS[:1, :1], TOKENS[:1, 1:])[0], logps)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization": "int8"}, "never quantized"),
        ({"quantization": "int4"}, "quantization='int4'.*int8"),
        ({"kv_quant_dtype": "int4"}, "kv_quant_dtype='int4'.*int8"),
    ],
)
def test_what_cannot_be_quantized_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_model(Fixture("qwen3").hf, maxtext_config=keys)
