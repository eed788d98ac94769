"""A server whose weights are in 16 bits follows its trainer's LoRA, from another process."""

import json

import jax
import numpy as np
import pytest
import qwix
from flax import nnx

from maxtext_vllm import TunixMaxTextAdapter, initialize, update_server
from maxtext_vllm.errors import WeightsError
from maxtext_vllm.weights.load import build_model
from maxtext_vllm.weights.trainer.live import LiveWeights
from tests.helpers import loras, models, rl, servers
from tests.helpers.models import TOKENS, Fixture
from tests.helpers.rl import NARROW

pytestmark = pytest.mark.slow

PROMPT = TOKENS[0, :40].tolist()


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    """Its activations are float32, so that only the weights' rounding could show."""
    flags = *servers.FEW_SHAPES, "--enforce-eager", "--dtype=float32", "--block-size=16"
    flags += (f"--additional-config={json.dumps({'maxtext_config': NARROW})}",)
    folder = tmp_path_factory.mktemp("server")
    variables = {"VLLM_SERVER_DEV_MODE": "1"}
    with servers.serving(tiny_llama, folder, *flags, environment=variables) as server:
        yield server


def post(server, route, **fields):
    return server.post(json.dumps(fields).encode(), route)


def trained(folder, **keys):
    actor = rl.with_lora(rl.actor_of(folder, maxtext_config=NARROW | keys))
    rl.small_update(actor)
    return actor


def gap(server, actor):
    return rl.served_gap(server, actor, PROMPT)


@pytest.mark.parametrize("form", ["huggingface", "maxtext"])
def test_an_update_too_small_for_bfloat16_moves_the_server_as_it_moves_the_trainer(
    server, tiny_llama, form
):
    fixture = Fixture("llama3.1")
    maxtexts = {"load_parameters_path": fixture.path, "model_name": fixture.model_name}
    actor = trained(tiny_llama, **maxtexts if form == "maxtext" else {})
    update_server(server.url, actor)
    assert gap(server, actor) < 1e-4
    rl.small_update(actor)
    hits = server.metric("prefix_cache_hits_total")
    assert gap(server, actor) > 1e-3
    assert server.metric("prefix_cache_hits_total") > hits
    update_server(server.url, actor)
    assert gap(server, actor) < 1e-4
    merged = LiveWeights(actor, actor.base.config, actor, initialize())
    rounded = build_model(merged, initialize(dtype="float32", **NARROW), None)
    assert gap(server, TunixMaxTextAdapter(rounded)) > 1e-3  # The control.


def test_a_later_update_may_have_another_rank_or_no_lora(server, tiny_llama):
    plain = rl.actor_of(tiny_llama, maxtext_config=NARROW)
    provider = qwix.LoraProvider(module_path=".*(key|out|wo)", rank=9, alpha=3.0)
    wider = qwix.apply_lora_to_model(
        nnx.clone(plain), provider, **plain.get_model_input(), rngs=nnx.Rngs(1)
    )
    rl.perturb(wider, nnx.LoRAParam)
    for actor in trained(tiny_llama), wider, plain:
        assert gap(server, actor) > 1e-4
        update_server(server.url, actor)
        assert gap(server, actor) < 1e-4


def test_a_refused_or_unfinished_update_and_a_sleep_lose_nothing(server, tiny_llama):
    actor = trained(tiny_llama)
    update_server(server.url, actor)
    with_head = rl.with_lora(rl.actor_of(tiny_llama), ".*(out|logits_dense)")
    with pytest.raises(WeightsError, match=r"logits_dense/kernel.*module_path"):
        update_server(server.url, with_head)
    diverged = trained(tiny_llama)
    nnx.update(diverged, jax.tree.map(lambda x: x * np.nan, nnx.state(diverged, nnx.LoRAParam)))
    with pytest.raises(WeightsError, match="not finite"):
        update_server(server.url, diverged)
    for file, message in ("absent", "is not a file"), ("model.safetensors", "does not fit"):
        assert post(server, "start_weight_update")[0] == 200
        info = {"path": str(tiny_llama), "lora_factors_path": str(tiny_llama / file)}
        status, text = post(server, "update_weights", update_info=info)
        assert status == 400 and message in text
    assert post(server, "start_weight_update")[0] == 200
    assert post(server, "update_weights", update_info={"path": str(tiny_llama)})[0] == 200
    assert gap(server, actor) < 1e-4
    assert post(server, "sleep?level=1")[0] == post(server, "wake_up")[0] == 200
    assert gap(server, actor) < 1e-4


def test_another_trainers_adapter_is_not_rounded_either(server, tiny_llama, tmp_path):
    base = tmp_path / "base"
    models.reference_model.__wrapped__(tiny_llama).bfloat16().float().save_pretrained(base)
    made = loras.peft_adapter(base, tmp_path, size=1e-3)
    info = {"path": str(base), "hf_lora_adapter_path": str(made.adapter)}
    assert post(server, "start_weight_update")[0] == 200
    assert post(server, "update_weights", update_info=info)[0] == 200
    assert post(server, "finish_weight_update")[0] == 200
    assert gap(server, lambda tokens: [loras.peft_logits(base, made.adapter, tokens)]) < 1e-4
    assert gap(server, rl.actor_of(made.merged, maxtext_config=NARROW)) > 1e-3  # The control.
