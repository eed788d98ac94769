"""Tunix's own rollout with our actor, in a folder whose every default would mislead it."""

import dataclasses
import json

import numpy as np
import pytest
from tunix.generate.mappings import MappingConfig
from tunix.generate.vllm_sampler import VllmConfig, VllmSampler
from tunix.rl.rollout.vllm_rollout import VllmRollout

from maxtext_vllm.adapters.tunix import stock_rollout
from maxtext_vllm.errors import ConfigError, WeightsError
from tests.helpers import models, rl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.copy_of("llama3.1", tmp_path_factory.mktemp("stock") / "m", dtype="bfloat16")
    models.write_tokenizer(folder, bos=False)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": 2}))
    return folder


@pytest.fixture(scope="module")
def actor(tiny_llama):
    return rl.actor_of(tiny_llama)


@pytest.fixture(scope="module")
def config(folder):
    return rl.rollout_config(rollout_vllm_model_version=str(folder), data_parallel_size=2)


@pytest.fixture(scope="module")
def rollout(folder, actor, config):
    class UsersOwn(VllmRollout):
        pass

    tokenizer = rl.tokenizer_of(folder)
    tokenizer.bos_token = "<s>"
    tokenizer.pad_token = tokenizer.eos_token
    return UsersOwn(actor, tokenizer, 128, rl.mesh_of([0, 1]), config)


def test_the_trainer_sees_transformers_ids_and_scores_as_the_sampler(rollout, actor, config):
    config = dataclasses.replace(config, top_k=5)
    output = rollout.generate(["w7 </s> w8", "w9"], config)
    prompts = output.left_padded_prompt_tokens
    assert [row[row != rollout.pad_id()].tolist() for row in prompts] == [[7, 2, 8], [9]]
    assert np.abs(rl.log_ratios(actor, output, rollout.pad_id(), config)).max() < 1e-4
    first = output.tokens[0]
    scores = rollout.get_per_token_logps(prompts[:1], [[*first, rollout.pad_id()]])
    models.assert_close(scores[0], [*output.logprobs[0], 0])


def test_data_parallelism_is_an_axis_of_the_one_engine(rollout):
    assert rollout.mesh.shape["data"] == 2


def test_a_seed_repeats_a_run_but_no_row_and_no_call(rollout, config, monkeypatch):
    config = dataclasses.replace(config, seed=3, temperature=1.5)

    def run():
        rollout._seeds._counts.clear()
        return [text for _ in range(2) for text in rollout.generate(["w7"] * 4, config).text]

    first = run()
    assert len(set(first)) == 8 and run() == first
    monkeypatch.setattr(stock_rollout, "uses_tpu_inference", lambda: True)
    with pytest.raises(ConfigError, match="Drop seed"):
        run()


def test_the_actors_end_tokens_stop_a_row(rollout, config):
    output = rollout.generate(["w7"], config, logit_bias={3: 100})
    assert output.tokens[0].tolist() == [3]


def test_a_bare_sampler_is_refused(folder, actor):
    arguments = {"model": str(folder), "max_model_len": 32, "enforce_eager": True}
    config = VllmConfig(
        mapping_config=MappingConfig.build(model=actor, backend="vllm_jax"),
        mesh=rl.mesh_of([0]),
        engine_kwargs=arguments,
    )
    with pytest.raises(WeightsError, match="bare VllmSampler"):
        VllmSampler(rl.tokenizer_of(folder), config).update_params({})
