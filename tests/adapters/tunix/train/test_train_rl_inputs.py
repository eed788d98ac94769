"""What `train-rl` makes of settings, data and rewards, all before a weight is read."""

import csv
import dataclasses
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from tunix.rl.common import compute_kl_divergence
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.grpo.drgrpo_learner import DrGRPOConfig

from maxtext_vllm.adapters.tunix.train import models
from maxtext_vllm.adapters.tunix.train.data.lengths import choose_lengths, prompt_limit
from maxtext_vllm.adapters.tunix.train.data.prompts import PromptMaker
from maxtext_vllm.adapters.tunix.train.folder import folder_of, opened
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.rl import algorithm as algorithms
from maxtext_vllm.adapters.tunix.train.rl import cluster
from maxtext_vllm.adapters.tunix.train.rl.inputs import load_data
from maxtext_vllm.adapters.tunix.train.settings.rl import Settings, read_settings
from maxtext_vllm.config.schema import known_keys
from maxtext_vllm.weights.tokenizer import load_tokenizer
from tests.helpers import ROOT
from tests.helpers.train_rl import ROWS, arguments, train, write_rows, write_task

EXAMPLE = ROOT / "examples/train_rl"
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


@pytest.fixture(scope="module")
def weightless(tiny_llama, tmp_path_factory):
    """So that a fault that is found only after the model has loaded gets another message."""
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(tiny_llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def task(tmp_path, weightless, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.path", list(sys.path))
    return write_task(tmp_path, weightless)


@pytest.fixture
def refusal(task, capsys):
    def refusal(**changes):
        assert train(task, **changes) == 2
        return capsys.readouterr().err

    return refusal


def read(task, *first, **changes):
    return read_settings(["", *first, *arguments(task, **changes)])


def data_of(task, *first, **changes):
    settings, config = read(task, *first, **changes)
    tokenizer = load_tokenizer(config)
    return load_data(
        settings, config, PromptMaker(settings, config, tokenizer, prompt_limit(config, 99))
    )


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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "w6"}\n\n{"prompt": \n', "Line 3 of"),
        ("a.json", '[{"prompt": "w6"},\n{]', "Line 2 of"),
        ("a.jsonl", '"w6"\n', "row 1 of .* must be an object"),
        ("a.jsonl", '{"text": "w6"}\n', r"no column named prompt.*\['text'\]"),
        ("a.jsonl", '{"prompt": "w6"}\n{"prompt": null}\n', "The prompt of row 2 .* is None"),
        ("a.jsonl", '{"prompt": " "}\n', "The prompt of row 1"),
        ("a.jsonl", '{"prompt": [{"content": "w6"}]}\n', "a role and content"),
        ("a.jsonl", '{"prompt": "w6", "n": 1}\n{"prompt": "w7"}\n', "row 2 .* lacks 'n'"),
        ("a.jsonl", '{"prompt": "w6", "completions": 1}\n', "column 'completions'"),
        ("a.jsonl", "", "has 0 rows"),
        ("a.jsonl", '{"prompt": "\xff"}', "UTF-8"),
        ("a.csv", "prompt,word\nw6,w6\nw7,w7,w7\n", "Line 3 of .* 3 fields"),
        ("a.parquet", "no table", "Cannot load dataset_name"),
    ],
)
def test_bad_data(name, content, message, refusal, tmp_path):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    sizes = {"batch_size": 2, "num_batches": 1, "num_test_batches": 0}
    assert re.search(message, refusal(dataset_name=tmp_path / name, **sizes))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def low(:", "SyntaxError"),
        ("import absent_module", "No module named 'absent_module'"),
        ("def low(completions, answer): pass", "given prompt, word, .*argument: 'answer'"),
        ("def low(completions):\n  return [int(c) for c in completions]", 'reward.py", line 2'),
        ("def low(completions): return 1.0", "one number for each completion"),
        ("def low(completions): return [1.0]", "Given 4, it returned"),
        ("def low(completions): return [float('nan')] * 4", "finite numbers.* row "),
        ("def low(completions): return ['1'] * 4", "finite numbers"),
    ],
)
def test_a_bad_reward_function(code, message, refusal, tmp_path):
    (tmp_path / "reward.py").write_text(code)
    assert re.search(message, refusal(), re.DOTALL)


def test_a_folder_that_is_not_ours_is_left_alone(refusal, tmp_path):
    run = tmp_path / "runs/run"
    run.mkdir(parents=True)
    (run / "metrics.jsonl").write_text("mine")
    assert "is not a run of train-rl" in refusal()
    assert {path.name: path.read_text() for path in run.iterdir()} == {"metrics.jsonl": "mine"}
    assert "is not a run of train-rl" in refusal(run_name="run/metrics.jsonl")
    assert "Cannot write to" in refusal(run_name="run/metrics.jsonl/below")


def test_two_runs_do_not_share_a_folder(refusal, task):
    settings, _ = read(task)
    with opened(folder_of(settings), settings):
        assert "Another train-rl is running" in refusal()


def test_every_format_gives_the_values_as_written(task, tmp_path):
    answers = ["007", "2020-01-01", "NA", "1e3", 'a,"b"\n\u2028c']
    rows = [{"prompt": f"w{6 + n}", "answer": answer} for n, answer in enumerate(answers)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(r, ensure_ascii=False) for r in rows))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for name, part in {"a1": rows[:2], "a2": rows[2:]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"{name}.parquet")
    options = {"batch_size": 1, "num_test_batches": 0, "enable_data_shuffling": False}
    for name in "a.jsonl", "a.json", "a.csv", "a*.parquet":
        data = data_of(task, dataset_name=tmp_path / name, **options)
        assert [row.columns for row in data.training.first] == rows


def test_a_dataset_that_is_laid_out_as_on_the_hub(task, tmp_path):
    folder = tmp_path / "dataset"
    folder.mkdir()
    write_rows(folder / "train.jsonl", ROWS[:20])
    write_rows(folder / "test.jsonl", ROWS[20:23])
    data = data_of(task, dataset_name=folder)
    assert {row.columns["word"] for row in data.held_out} == {"w26", "w27", "w28"}
    assert len(data.training) == 20


def test_no_held_out_prompt_is_trained_on(task, tmp_path):
    twice = write_rows(tmp_path / "twice.jsonl", ROWS[:40] * 2)
    data = data_of(task, dataset_name=twice, num_batches=17)
    assert len(data.held_out) == 4
    assert not {row.prompt for row in data.held_out} & {row.prompt for row in data.training.first}


def test_long_prompts_are_left_out_and_epochs_repeat(task, tmp_path):
    long = [{"prompt": "w6 " * 6, "word": "w6"}]
    file = write_rows(tmp_path / "long.jsonl", long * 9 + ROWS[:6])
    data = data_of(task, dataset_name=file, num_test_batches=0, num_batches=3, train_fraction=0.5)
    assert sorted(row.question for row in data.training.first) == sorted(
        r["prompt"] for r in ROWS[:6]
    )
    assert data.training.batch(2, 4) == [data.training.first[n] for n in (4, 5, 0, 1)]


def test_prompts_as_messages_as_plain_text_and_from_a_processor(task, tmp_path):
    def first(**changes):
        options = {"batch_size": 1, "num_batches": 1, "num_test_batches": 0}
        return data_of(task, **options, enable_data_shuffling=False, **changes).training[0]

    chat = write_rows(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "w9"}]}])
    assert first(dataset_name=chat, system_prompt="w8").prompt == "<s> w4 w8 w4 w9 w5"
    assert first(use_chat_template=False).prompt == "w6 w13"
    (tmp_path / "process.py").write_text(
        "def process_data(name, tokenizer, template, config, x):\n"
        "    return {'prompts': x['word'] + tokenizer.eos_token, 'n': config.rl.num_generations}"
    )
    row = first(dataset_processor_path=tmp_path / "process.py")
    assert (row.prompt, row.columns["n"]) == ("w6</s>", 4)


def test_a_reward_in_maxtexts_form_and_one_in_ours(task, tmp_path, monkeypatch):
    (tmp_path / "tiny_rewards.py").write_text(
        "import json\n"
        "def theirs(prompts, completions, answer, tmvp_config, **more):\n"
        "    assert more['question'] == ['w6'] * 2\n"
        "    right = (c in json.loads(a) for c, a in zip(completions, answer))\n"
        "    return [tmvp_config.reward_exact_answer * each for each in right]\n"
        "def ours(completions, answer, tests):\n"
        "    return [a + t.pop() for a, t in zip(answer, tests)]\n"
    )
    monkeypatch.chdir(tmp_path)
    keys = {
        "dataset_name": write_rows(
            tmp_path / "a.jsonl", [{"question": "w6", "answer": 12, "tests": [1, 2]}]
        ),
        "reward_functions": "tiny_rewards:theirs, tiny_rewards:ours",
        "reward_functions_path": "",
        "reward_exact_answer": 3,
        "batch_size": 1,
        "num_batches": 1,
        "num_test_batches": 0,
    }
    row = data_of(task, **keys).training[0]
    scores = Rewards(*read(task, **keys))([Completion(row, "12"), Completion(row, "1")], 0)
    assert [each.scores for each in scores.values()] == [[3, 0], [14, 14]]


def test_another_tunix_is_refused(task, tmp_path):
    (folder := tmp_path / "site/google_tunix-0.1.5.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: google-tunix\nVersion: 0.1.5\n")
    command = [Path(sys.executable).with_name("maxtext-vllm"), "train-rl", *arguments(task)]
    variables = os.environ | {"PYTHONPATH": str(folder.parent)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and "google-tunix==0.1.8" in done.stderr


def test_in_the_example_the_form_alone_earns_nothing():
    example = runpy.run_path(str(EXAMPLE / "counting.py"))
    rows = example["rows"]()
    answers = [row["answer"] for row in rows]
    assert example["correct"]([f"{answer}." for answer in answers], answers) == [1] * len(rows)
    assert max(Counter(answers).values()) / len(rows) < 0.002
    for place in 1, 2:
        assert not any(example["correct"]([row["prompt"].split()[place] for row in rows], answers))
    settings, _ = read_settings(["", EXAMPLE / "rl.yml"])
    assert settings.reward_functions == ["correct"]
