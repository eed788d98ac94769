"""Each test shows the fault that a patch for rollouts is for. When one fails, drop that patch."""

import inspect

import numpy as np
from tunix.generate.vllm_sampler import VllmSampler
from tunix.rl import common, rl_cluster
from tunix.rl.agentic.agentic_rl_learner import AgenticRLLearner
from tunix.rl.agentic.parser.chat_template_parser.parser import DefaultChatTemplateParser
from tunix.rl.agentic.trajectory import trajectory_collect_engine
from vllm import LLM

from tests.helpers import models


def test_tunixs_cluster_drops_routed_experts():
    assert "routed_experts" not in inspect.getsource(rl_cluster.RLEngine.generate)


def test_tunix_puts_vllms_rows_a_token_late():
    rows = np.arange(4).reshape(4, 1, 1)  # For a prompt of three tokens, and a completion of two.
    aligned = common.align_routed_experts([rows], [2], prompt_width=3, completion_width=2)
    assert aligned.ravel().tolist() == [-1, 0, 1, 2, 3]


def test_the_agentic_learner_does_not_take_what_its_collector_passes():
    name = "routed_experts_prompt_start"
    assert name in inspect.getsource(trajectory_collect_engine)
    assert name not in inspect.getsource(AgenticRLLearner._model_call)


def test_tunixs_sampler_gives_all_rows_one_seed_and_a_bos_and_pads_with_a_real_token():
    call = inspect.getsource(VllmSampler.__call__)
    assert "sampling_params.seed = seed" in call and "self.tokenizer.pad_id()" in call
    assert "bos_tok + input_ids" in inspect.getsource(VllmSampler.tokenize)


def test_tunixs_default_parser_starts_a_new_conversation_with_every_message(tmp_path):
    parser = DefaultChatTemplateParser(models.write_tokenizer(tmp_path))
    assert parser.parse([{"role": "user", "content": "w7"}], is_first_msg=False).startswith("<s>")


def test_vllm_takes_a_tokenizer_only_by_name():
    assert inspect.signature(LLM).parameters["tokenizer"].annotation == str | None
