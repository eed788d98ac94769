"""`train-rl` beyond synchronous GRPO: other algorithms, overlap, agents, hosts, reward models."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from maxtext_vllm.adapters.tunix.train.data.prompts import Row
from maxtext_vllm.adapters.tunix.train.rewards.arguments import Completion
from maxtext_vllm.adapters.tunix.train.rewards.rewards import Rewards
from maxtext_vllm.adapters.tunix.train.settings.rl import read_settings
from maxtext_vllm.errors import ConfigError
from tests.helpers import hosts, models, servers
from tests.helpers.models import slow_unless
from tests.helpers.train_rl import assert_same_checkpoint, history, saved, train, write_task

pytestmark = pytest.mark.slow

TEMPLATE = (
    " <s>{% for m in messages %} {{ {'assistant': 'w5', 'tool': 'w3'}.get(m.role, 'w4') }} "
    "{{ m.content }} </s>{% endfor %}{% if add_generation_prompt %} w5{% endif %}"
)
ENVIRONMENT = """
from tunix.rl.agentic.environments.base_environment import BaseTaskEnv, EnvStepResult

class Echo(BaseTaskEnv):
    def _initial_observation(self):
        return self.task["word"]

    def _step_impl(self, action):
        answer = {"role": "tool", "content": self.task["word"]}
        return EnvStepResult(answer, len(action) / 100, False, {})
"""


@pytest.fixture
def task(tiny_llama, tmp_path):
    return write_task(tmp_path, tiny_llama) | {"num_test_batches": 1, "rl.grpo_beta": 0}


def steps_of(task):
    return [line for line in history(task["base_output_directory"] / "run") if "reward" in line]


@pytest.mark.parametrize("apart", [True, slow_unless(False, False, in_ci=False)])
def test_overlap_keeps_its_bound_and_corrects_for_old_weights(apart, task, batches):
    if not apart:
        task |= {
            "use_pathways": False,
            "ici_tensor_parallelism": 2,
            "rollout_tensor_parallelism": 2,
        }
    assert train(task, off_policy_steps=2, learning_rate=1e-3, advantage_estimator="rloo") == 0
    assert [line["staleness"] for line in steps_of(task)] == [0, 1, 2, 2, 2]
    least = [float(figures["sampler_is/weight_min"]) for _, figures in batches]
    assert least[0] > 0.999 and max(least[1:]) < 0.9
    groups = np.reshape(batches[0][0].advantages, (4, 4))  # RLOO's are thirds of quarters.
    models.assert_close(groups * 12, np.round(groups * 12), 1e-5)


def test_dynamic_sampling_fills_a_batch_with_groups_that_teach(task, batches, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def low(completions, word):\n"
        "    return [len(c) * (int(w[1:]) % 2) for c, w in zip(completions, word)]"
    )
    keys = {"algo_variant": "dapo", "overlong_buffer_length": 2, "learning_rate": 1e-5}
    assert train(task, **keys) == 0
    lines = steps_of(task)
    assert {line["groups_with_signal"] for line in lines} == {1}
    assert max(line["sampled_groups"] for line in lines) > 4
    assert all(-1 <= line["rewards"]["overlong"] < 0 for line in lines)
    for batch, _ in batches:
        assert (batch.prompt_ids[:, -3] % 2 == 1).all()


def test_an_agent_is_trained_on_its_own_turns_alone(task, batches, tmp_path):
    (tmp_path / "echo.py").write_text(ENVIRONMENT)
    keys = {"env_class": f"{tmp_path}/echo.py:Echo", "num_batches": 1}
    keys |= {"rl.env_kwargs.max_steps": 2, "chat_template": TEMPLATE, "sampler_is": "token"}
    keys |= {"max_target_length": 60, "stop_strings": "[w1]", "reward_functions_path": ""}
    assert train(task, **keys, reward_functions="") == 0
    ((batch, figures),) = batches
    both_turns = 0
    for prompt, ids, mask in zip(
        batch.prompt_ids,
        np.array(batch.completion_ids),
        np.array(batch.completion_mask),
        strict=True,
    ):
        assert prompt[-5:].tolist() == [1, 4, (word := int(prompt[-3])), 2, 5]
        (given,) = np.nonzero((ids >= 0) & ~mask)
        if len(given):
            both_turns += 1
            assert ids[given[-1] - 4 : given[-1] + 1].tolist() == [2, 3, word, 2, 5]
            assert len(given) == 5 - mask[given[-1] - 4] and mask[given[-1] + 1]
    assert both_turns > 8
    # The sampler's second turn saw the very tokens that the trainer does.
    assert 0.999 < figures["sampler_is/weight_min"] <= figures["sampler_is/weight_max"] < 1.001
    assert steps_of(task)[0]["rewards"].keys() == {"environment"}


def test_ppo_learns_and_resumes_with_its_critic(task):
    task |= {
        "algo_variant": "ppo",
        "checkpoint_period": 3,
        "learning_rate": 2e-3,
        "grpo_beta": 0.01,
    }
    task |= {"num_batches": 6, "eval_sampling_strategy": "liberal", "num_eval_passes": 16}
    assert train(task) == 0
    run = task["base_output_directory"] / "run"
    other = shutil.copytree(run, run.with_name("other"))
    shutil.rmtree(other / "checkpoints/actor/6")  # As if killed between the two saves.
    assert train(task, run_name="other") == 0
    assert (lines := history(run)) == history(other)
    assert lines[-1]["held_out_reward"] > lines[0]["held_out_reward"] + 0.05
    for role in "actor", "critic":
        assert_same_checkpoint(run, other, 6, role)


@pytest.mark.exhaustive
def test_two_processes_give_ones_weights(task):
    task |= {"num_batches": 2, "adam_eps": 1e-3, "grpo_beta": 0.1}
    assert train(task, run_name="alone") == 0
    shared = {key: value for key, value in task.items() if not key.endswith("devices_fraction")}
    assert hosts.train(shared, "train-rl") == [0, 0]
    runs = [task["base_output_directory"] / name for name in ("run", "alone")]
    assert history(runs[0]) == history(runs[1])
    weights, expected = (saved(run, 2, "model_params") for run in runs)
    for path, array in expected.items():
        models.assert_close(weights[path], array, 1e-5)


@pytest.mark.exhaustive
def test_a_served_reward_model_gives_transformers_scores(tiny_llama, tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(tiny_llama, num_labels=1, pad_token_id=0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).float().eval()
    model.save_pretrained(tmp_path / "m")
    tokenizer = models.write_tokenizer(tmp_path / "m")
    row = Row("<s> w4 w6 w5", 4, None, "w6", {}, "a", "row 1 of a")
    completions = [Completion(row, text) for text in ("w7", "w8 w9")]
    with servers.serving(tmp_path / "m", tmp_path, *hosts.SMALL, "--api-key", "K") as server:
        rewards = Rewards(*read_settings(["", f"reward_functions={server.url}"]))
        with pytest.raises(ConfigError, match="row 1 of a: HTTP 401"):
            rewards(completions, 0)
        monkeypatch.setenv("MAXTEXT_VLLM_REWARD_API_KEY", "K")
        (result,) = rewards(completions, 0).values()
    for each, score in zip(completions, result.scores, strict=True):
        ids = tokenizer.apply_chat_template(each.prompt_messages + each.messages).input_ids
        assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)
