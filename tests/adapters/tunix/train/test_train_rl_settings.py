"""What `train-rl` makes of its settings, before a weight is read."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from tunix.rl.common import compute_kl_divergence
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.grpo.drgrpo_learner import DrGRPOConfig

from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.data.lengths import choose_lengths, prompt_limit
from maxtext_vllm.adapters.tunix.train.rl import algorithm as algorithms
from maxtext_vllm.adapters.tunix.train.rl import cluster
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings
from maxtext_vllm.config.schema import known_keys
from tests.helpers.rl_inputs import data_of, read

# The keys of MaxText 0.2.7's rl.yml that are no setting of train-rl, with their values there.
MAXTEXTS_OTHERS = yaml.safe_load("""
{num_trainer_slices: -1, num_samplers_slices: -1, weight_dtype: bfloat16, attention: dot_product,
 rl: {use_agentic_rollout: false, max_concurrency: 256, off_policy_steps: 0, system_prompt: '',
      epsilon_high: null, reshard_chunk_size: null, profiler_max_num_hosts: 1,
      profiler_timeout_secs: 60.0},
 decoder_layer_input: offload, query_proj: offload, key_proj: offload, value_proj: offload,
 checkpoint_storage_use_ocdbt: false, checkpoint_storage_use_zarr3: false,
 convert_checkpoint_if_possible: true, enable_goodput_recording: false, goodput_job_name: '',
 monitor_goodput: false, enable_pathways_goodput: false, max_seq_token_per_tpu: 0,
 hbm_utilization_vllm: 0.72, swap_space_vllm_gb: 2, decode_sampling_nucleus_p: 1.0,
 enable_dp_attention: false, max_num_batched_tokens: null, max_num_seqs: null,
 vllm_block_size: null, async_scheduling: true, stop_strings: null, return_routed_experts: false,
 reward_num_workers: 0, reward_worker_timeout_seconds: 180.0, math_verify_timeout: 120,
 math_verify_num_procs: null, skip_jax_distributed_system: true, vllm_load_format: dummy,
 debug_converter: false, gcs_debug_path: '', logical_axis_rules: [[norm, [tensor]]],
 learning_rate: 3e-6, eval_batch_size: -1, train_micro_batch_size: -1, reward_functions: '',
 hf_subset: main, data_template_path: maxtext/examples/chat_templates/task.json}
""")


def test_a_good_task_gets_as_far_as_the_weights(refusal):
    assert "safetensors" in refusal()
    assert "safetensors" in refusal(learning_rate=0.5)  # It took no step, so nothing binds it.


def test_maxtexts_file_finds_its_template_in_its_tree(task, tmp_path):
    file = tmp_path / "src/maxtext/configs/post_train/rl.yml"
    template = tmp_path / "src" / MAXTEXTS_OTHERS["data_template_path"]
    for path in file, template:
        path.parent.mkdir(parents=True)
    file.write_text(yaml.safe_dump(MAXTEXTS_OTHERS))
    parts = {"SYSTEM_PROMPT": "{solution_start_token}", "TEMPLATE": "{system_prompt} {question}"}
    template.write_text(json.dumps(parts))
    data = data_of(task, file, solution_start_token="w200", enable_data_shuffling=False)
    assert data.training[0].prompt == "<s> w4 w200 w6 w13 w5"


def test_few_keys_are_neither_maxtexts_nor_tunixs():
    configs = algorithms.GRPOConfig, algorithms.PPOConfig, DAPOConfig
    theirs = {*known_keys(), *(field.name for c in configs for field in dataclasses.fields(c))}
    assert Settings.model_fields.keys() - theirs == set(
        """
        coordinator_address critic_learning_rate dataset_encoding env_class env_kwargs
        max_num_gen_batches mm_processor_kwargs num_processes overlong_buffer_length
        overlong_buffer_penalty process_id prompt_column resume_despite reward_inputs reward_weights
        """.split()
    )


@pytest.mark.parametrize(
    ("variant", "theirs"),
    [("drgrpo", DrGRPOConfig), ("dapo", DAPOConfig), ("ppo", algorithms.PPOConfig)],
)
def test_a_variant_is_tunixs(variant, theirs, task):
    ours = algorithms.algorithm(read(task, algo_variant=variant, sampler_is="none")[0])
    names = {"advantage_estimator", "loss_agg_mode", "epsilon_high", "gae_lambda", "kl_method"}
    for name in (names | ({"beta"} if variant == "dapo" else set())) & set(dir(ours)):
        assert getattr(ours, name) == getattr(theirs(), name)


def test_the_keys_reach_tunix(task):
    keys = {
        "rl.loss_algo": "gspo-token",
        "rl.loss_agg_mode": "token-mean",
        "rl.grpo_beta": 0.3,
        "rl.grpo_epsilon": 0.1,
        "rl.epsilon_high": 0.4,
        "rl.num_iterations": 2,
        "rl.sampler_is": "none",
        "generation_configs.standard.eval_top_k": 7,
        "eval_sampling_strategy": "standard",
        "decode_sampling_nucleus_p": 0.8,
    }
    settings, config = read(task, **keys)
    algorithm = algorithms.algorithm(settings)
    assert (algorithm.loss_algo, algorithm.loss_agg_mode) == ("gspo-token", "token-mean")
    assert (algorithm.beta, algorithm.epsilon, algorithm.epsilon_high) == (0.3, 0.1, 0.4)
    assert (algorithm.num_generations, algorithm.num_iterations) == (4, 2)
    rollouts = cluster.rollout_configs(settings, config, choose_lengths(config, 99, [5])).values()
    sampling = [(c.temperature, c.top_k, c.top_p, c.max_tokens_to_generate) for c in rollouts]
    assert sampling == [(0.9, 50, 0.8, 4), (0.7, 7, 0.95, 4)]


@pytest.mark.parametrize(
    ("changes", "correction", "replay"),
    [
        ({}, None, False),
        ({"weight_dtype": "bfloat16", "return_routed_experts": False}, "token", True),
        ({"dtype": "bfloat16", "rl.num_iterations": 2}, "token", True),
        ({"quantization": "int8"}, "token", True),
        ({"quantize_kvcache": True}, "token", True),
        ({"vllm_additional_config": "{maxtext_config: {quantization: int8}}"}, "token", True),
        ({"rl.sampler_is": "token", "rl.sampler_is_threshold": 3}, "token", True),
        ({"dtype": "bfloat16", "rl.sampler_is": "none"}, None, False),
        ({"dtype": "bfloat16", "rl.use_rollout_logps": True}, None, True),
        ({"return_routed_experts": True}, None, True),
        ({"rl.off_policy_steps": 1, "rl.use_rollout_logps": True}, "token", True),
    ],
)
def test_a_sampler_that_rounds_is_corrected_for(changes, correction, replay, task):
    settings, config = read(task, **changes)
    settings = algorithms.with_correction(
        settings, config, has_experts=True, mesh=jax.make_mesh((1,), "x")
    )
    algorithm = algorithms.algorithm(settings)
    sampling, _ = cluster.rollout_configs(
        settings, config, choose_lengths(config, 99, [5])
    ).values()
    assert (algorithm.sampler_is, sampling.return_routed_experts) == (correction, replay)
    assert algorithm.sampler_is_threshold == changes.get("rl.sampler_is_threshold", 2)
    assert not correction or (algorithm.use_rollout_logps and sampling.return_logprobs)


def test_the_kl_penalty_pulls_towards_the_reference(task):
    mode = algorithms.algorithm(read(task, sampler_is="none")[0]).kl_loss_mode
    slope = jax.grad(lambda own: compute_kl_divergence(own, jnp.array(-2.0), mode))
    assert slope(-3.0) < slope(-2.0) == 0 < slope(-1.0)


@pytest.mark.parametrize(
    ("prompt", "target", "limit", "completion", "total", "longest"),
    [
        ("", "", 4095, 768, 1668, 900),
        ("", 1000, 999, 990, 1000, 900),
        (900, "", 900, 768, 1668, 900),
        (100, "", 100, 924, 1024, 100),
        (900, 1000, 900, 100, 1000, 900),
    ],
)
def test_lengths_that_are_not_given(prompt, target, limit, completion, total, longest, task):
    given = task | {"max_prefill_predict_length": prompt, "max_target_length": target}
    _, config = read({key: value for key, value in given.items() if value != ""})
    assert prompt_limit(config, 4096) == limit
    lengths = choose_lengths(config, 4096, [n for n in (10, 300, 900) if n <= limit])
    assert (lengths.completion, lengths.total) == (completion, total)
    assert lengths.prompt == longest


def test_the_schedule_spans_every_update(task):
    settings, _ = read(task, num_iterations=2, num_epoch=2, adam_weight_decay=0)
    optimizer = cluster.optimizer(settings)
    state = optimizer.init(jnp.zeros(()))
    moves = []
    for _ in range(20):
        move, state = optimizer.update(jnp.ones(()), state, jnp.zeros(()))
        moves.append(-float(move))
    cosine = 1e-2 * (1 + np.cos(np.pi * np.arange(18) / 18)) / 2
    np.testing.assert_allclose(moves, [0, 5e-3, *cosine], atol=1e-6)


def test_devices_are_split_as_in_maxtext(task):
    def ids(**changes):
        halves = {"trainer_devices_fraction": 0.5, "sampler_devices_fraction": 0.5}
        meshes = models.meshes(*read(task, **halves, **changes), jax.devices())
        return [np.squeeze(mesh.device_ids).tolist() for mesh in meshes]

    assert ids(ici_tensor_parallelism=2) == [[[0, 1], [2, 3]], [4, 5, 6, 7]]
    assert ids(use_pathways=False) == ids(chips_per_vm=8) == [list(range(8))] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_generatons": 4}, "Did you mean 'num_generations'"),
        ({"rl.num_generations": 1}, "Raise num_generations"),
        ({"rl.loss_algo": "ppo"}, "'grpo' or 'gspo-token'"),
        ({"rl.sampler_is": "sequence"}, "'auto' or 'token'"),
        ({"return_routed_experts": True}, "has no experts"),
        ({"rl.gae_lambda": 0.5}, "without rl.algo_variant=ppo"),
        ({"rl.algo_variant": "ppo", "rl.dynamic_sampling": True}, "with rl.algo_variant=ppo"),
        ({"rl.algo_variant": "dapo", "rl.grpo_beta": 0.1}, "no KL penalty"),
        ({"rl.off_policy_steps": 1, "rl.sampler_is": "none"}, "older weights"),
        ({"rl.overlong_buffer_length": 5}, "over the 4 tokens"),
        ({"rl.env_class": "Calculator"}, "FILE.py:CLASS"),
        ({"rl.env_kwargs.turns": 2}, "without rl.env_class"),
        ({"reward_functions": "http://me:key@127.0.0.1"}, "Put its key in"),
        ({"reward_weights": "1,2"}, "a number for each"),
        ({"num_processes": 2}, "For several hosts"),
        ({"rl.system_prompt": "Be brief"}, "Use system_prompt"),
        ({"steps": 100}, "num_batches"),
        ({"opt_type": "sgd"}, "Only opt_type=adamw"),
        ({"dcn_data_parallelism": 2}, "devices of all hosts"),
        ({"learning_rate": "nan"}, "finite"),
        ({"generation_configs.greedy.eval_topk": 3}, "Did you mean 'eval_top_k'"),
        ({"eval_sampling_strategy": "wild"}, "greedy, standard, liberal"),
        ({"eval_mode": "maj", "num_eval_passes": 3}, "Use pass or pass_at_1"),
        ({"decode_sampling_temperature": 0}, "nothing would be learned"),
        ({"max_target_length": 8}, "counts the prompt"),
        ({"max_target_length": 10**6}, "131072 positions"),
        ({"train_micro_batch_size": 3}, "must divide batch_size=4"),
        ({"rollout_tensor_parallelism": 2}, "the sampler's 1 device"),
        ({"trainer_devices_fraction": 0.01}, "no device"),
        ({"lora.enable_lora": True, "lora.lora_rank": 4}, "lora.lora_alpha"),
        ({"lora.lora_rank": 4}, "without lora.enable_lora"),
        ({"lora.lora_restore_path": "run"}, "Merge that adapter"),
        ({"hf_lora_adapter_path": "peft"}, "Merge that adapter"),
        (
            {"enable_lora": True, "lora_rank": 4, "lora_alpha": 4, "lora_module_path": "(q"},
            "regular expression",
        ),
        ({"data_template_path": "maxtext/absent.json"}, "unset it with data_template_path="),
        ({"dataset_name": ""}, "Set dataset_name"),
        ({"dataset_name": "absent.jsonl"}, "Found no file for dataset_name"),
        ({"eval_dataset_name": "nobody/absent"}, "Cannot load eval_dataset_name"),
        ({"num_batches": 39}, "has 152 rows to train on"),
        ({"max_prefill_predict_length": 3}, "raise max_prefill_predict_length"),
        ({"test_batch_start_index": 8}, "no row to evaluate on"),
        ({"reward_functions": ""}, "No name in reward_functions"),
        ({"reward_functions": "", "reward_functions_path": ""}, "no column named answer"),
        ({"reward_functions": "lo"}, "Did you mean 'low'"),
        ({"reward_functions_path": ""}, "does not say where it is"),
        ({"reward_functions_path": "absent.py"}, "Found no Python file"),
        ({"base_output_directory": "ftp://host"}, "must be a folder, gs://"),
        ({"remat_policy": "ful"}, "remat_policy='ful'"),
        ({"max_seq_token_per_tpu": 100}, "256 or more"),
        ({"max_seq_token_per_tpu": 256, "max_target_length": 300}, "less than the longest sample"),
        ({"max_seq_token_per_tpu": 256, "train_micro_batch_size": 2}, "Set only one"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_setting(changes, message, refusal, tmp_path):
    assert message in refusal(**changes)
    assert not (tmp_path / "runs").exists()
