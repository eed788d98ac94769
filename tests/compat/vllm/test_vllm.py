"""Each test shows the fault that a patch of vLLM is for. When one fails, drop the patch."""

import dataclasses
import functools
import importlib.metadata
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import zmq
from vllm import EngineArgs, SamplingParams
from vllm.config import MultiModalConfig, ParallelConfig, VllmConfig
from vllm.platforms.interface import Platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.hashing import sha256
from vllm.utils.network_utils import zmq_socket_ctx
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import core, utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager

from maxtext_vllm.compat.tpu_inference.prefix_sharing import SharesPagesNextStep
from maxtext_vllm.compat.vllm import gpu_ids
from maxtext_vllm.compat.vllm.engine.empty_tensors import sendable_tensor
from maxtext_vllm.compat.vllm.engine.engine_process import engine_owns_process
from maxtext_vllm.compat.vllm.engine.failed_requests import FailsRequestsAlone, OutputWithFailures
from maxtext_vllm.compat.vllm.engine.grouped_pages import GroupsPages, PageGroups
from maxtext_vllm.compat.vllm.front_end import parser as vllm_parser
from maxtext_vllm.compat.vllm.processes import stopping
from maxtext_vllm.compat.vllm.sampling_params import verify_fields
from tests.helpers.models import Fixture

PAGE = 16


@pytest.fixture(scope="module")
def config():
    arguments = {"skip_tokenizer_init": True, "max_model_len": 64, "async_scheduling": False}
    config = EngineArgs(model=str(Fixture("llama3.1").hf), **arguments).create_engine_config()
    config.cache_config.num_gpu_blocks = 32
    return config


def with_two_equal_requests(kind, config):
    spec = FullAttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=8, dtype=torch.uint8)
    cache = KVCacheConfig(32, [], [KVCacheGroupSpec(["layer"], spec)])
    scheduler = kind(config, cache, StructuredOutputManager(config), PAGE)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(PAGE, sha256)
    for name in "ab":
        prompt = list(range(PAGE + 1))
        scheduler.add_request(Request(name, prompt, SamplingParams(), None, block_hasher=hasher))
    return scheduler


@pytest.mark.parametrize(
    ("kind", "status"),
    [(Scheduler, RequestStatus.RUNNING), (FailsRequestsAlone, RequestStatus.FINISHED_ERROR)],
)
def test_failed_requests(kind, status, config):
    scheduler = with_two_equal_requests(kind, config)
    failed, healthy = scheduler.requests.values()
    output = OutputWithFailures(["a", "b"], {"a": 0, "b": 1}, [[], [5]], failures={"a": "NaN"})
    scheduler.update_from_output(scheduler.schedule(), output)
    assert (failed.status, healthy.status) == (status, RequestStatus.RUNNING)
    assert not [
        f.name for f in dataclasses.fields(ModelRunnerOutput) if re.search("error|fail", f.name)
    ]


@pytest.mark.parametrize(("kind", "computed"), [(Scheduler, 1), (SharesPagesNextStep, PAGE + 1)])
def test_tpu_prefix_sharing(kind, computed, config):
    assert with_two_equal_requests(kind, config).schedule().num_scheduled_tokens["b"] == computed


def test_tpu_grammar_order():
    """Read, not imported: the import would change vLLM for the other tests."""
    path = "tpu_inference/runner/structured_decoding_manager.py"
    source = importlib.metadata.distribution("tpu-inference").locate_file(path).read_text()
    assert re.search(r"sorted\(\s*grammar_output.structured_output_request_ids", source)
    assert "sorted(" not in inspect.getsource(Scheduler.get_grammar_bitmask)


def sent(value):
    return MsgpackDecoder(type(value)).decode(MsgpackEncoder().encode(value))


@pytest.mark.parametrize("shape", [(0,), (0, 1), (0, 3), (2, 0)])
def test_empty_tensors(shape):
    assert sent(sendable_tensor(np.zeros(shape, np.int32))).shape == shape
    with pytest.raises(RuntimeError, match="stride"):
        sent(torch.from_numpy(np.zeros(0, np.int32)))


def test_a_failed_requests_empty_logprobs_need_no_patch():
    lists = LogprobsLists(np.zeros((2, 3), np.int32), np.zeros((2, 3), "f"), np.zeros(2, np.int32))
    assert sent(lists.slice_request(1, 0)).logprobs.shape == (0, 3)


def test_engine_threads():
    source = inspect.getsource(core)
    assert "excepthook" not in source
    assert "input_thread.is_alive" not in inspect.getsource(core.EngineCoreProc.run_busy_loop)
    askers = {
        name
        for name, method in inspect.getmembers(core.DPEngineCoreProc, inspect.isfunction)
        if "output_thread.is_alive" in inspect.getsource(method)
    }
    assert askers == {"_send_engine_dead", "_eep_send_engine_core_notification"}


def test_engine_process():
    names = [f.name for kind in (VllmConfig, ParallelConfig) for f in dataclasses.fields(kind)]
    assert not [name for name in names if re.search("inproc|in_process|multiprocess", name)]
    constructor = inspect.unwrap(core.EngineCoreProc.__init__)
    assert constructor.__code__.co_qualname == "EngineCoreProc.__init__"
    assert not engine_owns_process()


@pytest.mark.slow
def test_forking():
    """A spawned engine would import these again."""
    code = "import sys, vllm.v1.engine.core; print({'torch', 'transformers'} <= set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == "True"


@pytest.mark.parametrize("name", ["0", "12", "GPU-8932f937", "MIG-GPU-8932f937-d72c/1/0"])
def test_gpu_ids(name):
    assert gpu_ids.to_name(gpu_ids.to_id(name)) == name
    with pytest.raises(ValueError, match="integer"):
        ParallelConfig(assigned_physical_gpu_ids=["GPU-8932f937"])


def test_sampling_params(config):
    params = SamplingParams()
    params.top_p = 7.0
    params.verify(config.model_config, None, None, None)
    with pytest.raises(Exception, match="top_p"):
        verify_fields(params)


def test_stopping(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    with zmq_socket_ctx("inproc://test", zmq.PULL):
        interrupted()
    monkeypatch.setattr(utils, "wait_for_engine_startup", interrupted)
    stopping.heed_signals_while_starting()
    with pytest.raises(SystemExit), zmq_socket_ctx("inproc://test", zmq.PULL):
        utils.wait_for_engine_startup()
    assert "propagate_error" not in inspect.getsource(AsyncLLM.shutdown)


def test_vllm_parser():
    assert not [name for name in dir(Platform) if re.search("middleware|model_path", name)]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    assert parser.parse_args(["--model=~/a"]).model == "~/a"
    vllm_parser.set_type(parser, ["model"], str.upper)
    assert parser.parse_args(["--model=~/a"]).model == "~/A"


def test_orphans():
    from vllm.v1.engine import coordinator

    for module in core, coordinator:
        assert not re.search("parent_process|getppid|PDEATHSIG", inspect.getsource(module))


def test_vllm_hooks():
    hooks = " ".join(dir(Platform))
    assert not re.search("engine_args|structured_output_manager|before_sleep", hooks)
    assert "config" not in str(inspect.signature(Platform.validate_request))
    assert "if self.backend is None" in inspect.getsource(StructuredOutputManager.grammar_init)
    sleep = inspect.getsource(core.EngineCore.sleep)
    assert sleep.index("pause_scheduler(") < sleep.index("model_executor.sleep(")


def test_engine_core():
    from vllm.v1.engine.async_llm import AsyncLLM

    assert "model_executor" not in inspect.getsource(core.EngineCore.preprocess_add_request)
    assert "reset" not in inspect.getsource(AsyncLLM.finish_weight_update)


def test_routed_experts():
    from vllm.config import VllmConfig

    assert "model_config.is_moe" in inspect.getsource(VllmConfig._verify_aux_output_compatibility)


def test_failed_pooling():
    from vllm.v1.engine.output_processor import OutputProcessor

    source = " ".join(inspect.getsource(OutputProcessor.process_outputs).split())
    assert "if pooling_output is None: assert req_state.detokenizer is not None" in source
    assert source.count("pooling_output = EMPTY_CPU_TENSOR") == 1


def test_pooling_inputs():
    from vllm.entrypoints.pooling.embed import io_processor
    from vllm.renderers import TokenizeParams

    assert "default_prompt_name" not in inspect.getsource(io_processor)
    options = TokenizeParams(8, truncate_prompt_tokens=2, truncation_side="right")
    with_end_token = {"prompt_token_ids": [5, 6, 2]}
    assert options.apply_post_tokenization(None, with_end_token) == {"prompt_token_ids": [5, 6]}


def test_hosts():
    from vllm.entrypoints.cli import serve

    assert "executor = MultiprocExecutor(vllm_config" in inspect.getsource(serve.run_headless)
    assert "process_timeout == 0 and current_platform.is_rocm()" in inspect.getsource(utils)


def test_grouped_pages(config):
    scheduler = with_two_equal_requests(Scheduler, config)
    kind = functools.partial(GroupsPages, page_groups=PageGroups(2, PAGE))
    grouped = with_two_equal_requests(kind, config)
    for each in scheduler, grouped:
        hasher = kv_cache_utils.get_request_block_hasher(PAGE, sha256)
        each.add_request(Request("c", [7] * 20, SamplingParams(), None, block_hasher=hasher))
    pages = [
        [new.block_ids[0] for new in s.schedule().scheduled_new_reqs] for s in (scheduler, grouped)
    ]
    assert pages == [[[1, 2], [1, 3], [4, 5]], [[32, 33], [32, 34], [1, 2]]]


def test_further_samples(config):
    """vLLM's own scheduler has the second of two equal prompts compute all of its last page."""
    scheduler = with_two_equal_requests(Scheduler, config)
    hasher = kv_cache_utils.get_request_block_hasher(PAGE, sha256)
    for id_ in "cd":
        scheduler.add_request(Request(id_, [7] * 20, SamplingParams(), None, block_hasher=hasher))
    assert scheduler.schedule().num_scheduled_tokens["d"] == 20 - PAGE


def test_admission(config):
    """vLLM's own scheduler keeps a request that cannot fit, and counts only a step's adapters."""
    scheduler = with_two_equal_requests(Scheduler, config)
    pool = scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks() - 1)
    assert not scheduler.schedule().num_scheduled_tokens
    assert len(scheduler.waiting) == 2 and not scheduler.grammar_compile_error_reqs
    source = " ".join(inspect.getsource(Scheduler.schedule).split())
    assert "lora_int_id for req in scheduled_running_reqs" in source
    assert "self._handle_blocked_waiting_request(request)" in source
    assert scheduler.need_mamba_block_aligned_split is False


def test_tool_calls():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.tool_parsers import structural_tag_registry as registry
    from vllm.tool_parsers.utils import extract_types_from_schema

    tools = [ChatCompletionToolsParam(function={"name": "f"})]
    resolve = registry.resolve_tool_strictness
    (tool,) = resolve(tools, "required", registry.ToolStrictLevel.AUTO)
    assert tool.function.strict is False
    for schema in {"$ref": "#/$defs/an_object"}, {"const": 7}:
        assert extract_types_from_schema(schema) == ["string"]


def test_chat_templates(config, tiny_llama):
    from vllm.renderers import hf

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    render = hf.safe_apply_chat_template
    arguments = config.model_config, tokenizer, [{"role": "user", "content": "w9"}]
    assert render(*arguments, tools=[{"name": "f"}]) == render(*arguments, tools=[])


def test_options_with_drafts():
    with pytest.raises(Exception, match="min_p"):
        SamplingParams._validate_spec_decode(SamplingParams(min_p=0.1), object())


def test_run_batch():
    from vllm.entrypoints.launchers import run_batch

    assert "build_app" not in inspect.getsource(run_batch)


def test_the_processor_cache_cannot_be_kept_in_the_front_end():
    with pytest.raises(ValueError, match="mm_processor_cache_type"):
        MultiModalConfig(mm_processor_cache_type="processor_only")
