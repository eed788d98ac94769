"""Every option that vLLM and the official clients have is classed, once."""

import dataclasses
import typing

import pydantic
import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import StructuredOutputsConfig
from vllm.entrypoints.generate.base import protocol
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from maxtext_vllm.adapters.vllm.config import engine_flags
from maxtext_vllm.adapters.vllm.server import body_fields, refusals
from tests.helpers.models import Fixture
from tests.helpers.servers import routes_of

LLAMA = str(Fixture("llama3.1").hf)


def test_engine_arguments():
    by_value = [flag.name[2:].replace("-", "_") for flag in engine_flags.FLAGS]
    classed = [
        *engine_flags.HONOURED,
        *engine_flags.HARMLESS,
        *engine_flags.REFUSED,
        *engine_flags.REFUSED_UNDER_ANOTHER_NAME,
        *engine_flags.REFUSED_WITH_IMAGES,
    ]
    fields = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    assert sorted(classed + [name for name in by_value if name in fields]) == sorted(fields)


def test_an_engine_argument_of_a_later_vllm_is_refused():
    later = dataclasses.make_dataclass("Later", [("new_idea", int, 0)], bases=(AsyncEngineArgs,))
    later(model=LLAMA, compilation_config={"mode": 0}).create_engine_config()
    with pytest.raises(ValueError, match="--new-idea"):
        later(model=LLAMA, new_idea=1).create_engine_config()


def test_sampling_parameters():
    classed = [*refusals.HONOURED, *refusals.HARMLESS, *refusals.REFUSED]
    assert sorted(classed) == sorted(SamplingParams.__struct_fields__)


def unclassed(names, honoured):
    return set(names) - honoured - body_fields.HARMLESS - body_fields.REFUSED.keys()


def test_the_body_of_every_route():
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(["--enable-scale-out"])
    bodies = {}
    for route in routes_of(build_app(arguments, ("generate",)).router):
        if (field := getattr(route, "body_field", None)) and not route.path.endswith("/derender"):
            kind = field.field_info.annotation
            models = typing.get_args(kind) or [kind]
            assert all(issubclass(model, pydantic.BaseModel) for model in models)
            bodies[route.path] = {name for model in models for name in model.model_fields}
    assert bodies.keys() == body_fields.HONOURED.keys()
    for path, names in bodies.items():
        assert not unclassed(names, body_fields.HONOURED[path]), path
        passed_on = bodies["/v1/chat/completions"] if path.endswith("/batch") else set()
        extra = {"return_token_offsets"} if path.endswith("/render") else set()
        assert body_fields.HONOURED[path] <= names | passed_on | extra, path


def fields_of(kind):
    if isinstance(kind, type):
        return set(kind.model_fields)
    members = [
        each for each in typing.get_args(kind) if not isinstance(each, pydantic.fields.FieldInfo)
    ]
    return set().union(*map(fields_of, members))


def test_the_body_of_every_route_of_a_pooling_model():
    from vllm.entrypoints.pooling.classify.api_router import router as classify
    from vllm.entrypoints.pooling.embed.api_router import router as embed
    from vllm.entrypoints.pooling.pooling.api_router import router as pooling
    from vllm.entrypoints.pooling.scoring.api_router import router as scoring

    routes = [*classify.routes, *embed.routes, *pooling.routes, *scoring.routes]
    assert {route.path for route in routes} == body_fields.POOLING.keys()
    for route in routes:
        names = fields_of(route.body_field.field_info.annotation)
        assert not unclassed(names, body_fields.POOLING[route.path]), route.path
        assert body_fields.POOLING[route.path] <= names, route.path


def test_options_within_a_body():
    formats = typing.get_args(protocol.AnyResponseFormat)
    within = {
        "repetition_detection": [f.name for f in dataclasses.fields(RepetitionDetectionParams)],
        "response_format": [name for model in formats for name in model.model_fields],
        "structured_outputs": [
            f.name for f in dataclasses.fields(StructuredOutputsParams) if f.init
        ],
    }
    for name, honoured in body_fields.HONOURED_WITHIN.items():
        assert not unclassed(within[name], honoured)


@pytest.mark.parametrize(
    ("route", "params"),
    [
        ("/v1/completions", completion_create_params.CompletionCreateParamsBase),
        ("/v1/chat/completions", chat_create_params.CompletionCreateParamsBase),
        ("/v1/responses", response_create_params.ResponseCreateParamsBase),
        ("/v1/messages", message_create_params.MessageCreateParamsBase),
    ],
)
def test_what_the_official_clients_send(route, params):
    assert not unclassed(params.__annotations__, body_fields.HONOURED[route])


def test_a_field_that_asks_for_nothing_passes():
    neutral = {"best_of": 2, "n": 2, "guided_json": None, "functions": [], "store": True, "x": None}
    assert body_fields.problem_with("/v1/chat/completions", neutral) is None
    assert "tools" in body_fields.problem_with("/v1/chat/completions/batch", {"tools": [{}]})
    assert "best_of" in body_fields.problem_with("/invocations", {"best_of": 2})


def test_an_operator_can_let_a_gateways_fields_pass(monkeypatch):
    assert "trace" in body_fields.problem_with("/v1/completions", {"trace": 0})
    monkeypatch.setenv("MAXTEXT_VLLM_IGNORE_FIELDS", "tenant,trace")
    assert body_fields.problem_with("/v1/completions", {"trace": 0}) is None


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/chat/completions",
            {"tool_choice": {"type": "function"}, "response_format": {"type": "json_object"}},
        ),
        ("/v1/chat/completions", {"tool_choice": "required", "structured_outputs": {"regex": "a"}}),
        ("/v1/responses", {"tool_choice": "required", "text": {"format": {"type": "json_object"}}}),
        ("/v1/messages", {"tool_choice": {"type": "any"}, "output_config": {"format": {"a": 1}}}),
    ],
)
def test_a_forced_tool_call_does_not_silently_replace_another_constraint(route, body):
    assert "would override" in body_fields.problem_with(route, body)
    assert body_fields.problem_with(route, body | {"tool_choice": "auto"}) is None


def test_a_grammar_library_that_this_vllm_cannot_import_is_refused():
    config = StructuredOutputsConfig(backend="lm-format-enforcer")
    arguments = AsyncEngineArgs(LLAMA, structured_outputs_config=config)
    with pytest.raises(ValueError, match="lm-format-enforcer"):
        arguments.create_engine_config()
    with pytest.raises(ImportError):
        import lmformatenforcer.integrations.vllm  # noqa: F401
