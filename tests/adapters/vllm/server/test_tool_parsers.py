"""A tool call that a parser cannot constrain is refused, by vLLM's own renderer of requests."""

import asyncio

import pytest
from vllm import EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer

from tests.helpers import models


def rendered(folder, parser, choice, strict, **fields):
    config = EngineArgs(model=str(folder)).create_engine_config()
    renderer = OnlineRenderer(
        config.model_config,
        renderer_from_config(config),
        request_logger=None,
        chat_template="{{ tools }}",
        chat_template_content_format="string",
        enable_auto_tools=bool(parser),
        tool_parser=parser,
    )
    function = {"name": "f", "parameters": {"type": "object"}, "strict": strict}
    request = ChatCompletionRequest(
        messages=[{"role": "user", "content": "w9"}],
        tools=[{"type": "function", "function": function}],
        tool_choice=choice,
        **fields,
    )
    asyncio.run(renderer.render_chat(request))
    return request


@pytest.mark.parametrize(("choice", "strict"), [("required", None), ("auto", True)])
def test_a_call_is_constrained_or_refused(tiny_llama, choice, strict):
    assert rendered(tiny_llama, "hermes", choice, strict).structured_outputs
    with pytest.raises(VLLMValidationError, match="cannot enforce"):
        rendered(tiny_llama, "gemma4", choice, strict)


def test_a_call_that_is_left_to_the_model_needs_no_grammar(tiny_llama):
    assert not rendered(tiny_llama, "gemma4", "auto", None).structured_outputs


def test_gpt_oss_with_no_parser_refuses_a_required_call(tmp_path):
    folder = models.copy_of("gpt-oss", tmp_path / "model")
    models.write_tokenizer(folder)
    with pytest.raises(VLLMValidationError, match="cannot enforce"):
        rendered(folder, None, "required", None)


def test_a_tool_stays_callable_beside_a_format_that_xgrammar_lacks(tiny_llama):
    schema = {"name": "n", "schema": {"type": "integer", "multipleOf": 7}}
    answer = {"type": "json_schema", "json_schema": schema}
    request = rendered(tiny_llama, "hermes", "auto", True, response_format=answer)
    tag = request.structured_outputs.structural_tag
    assert "<tool_call>" in tag and "multipleOf" in tag
