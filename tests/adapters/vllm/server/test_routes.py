"""Every route of a real `vllm serve`, across its process boundary. The model is tiny and random."""

import collections
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.helpers import models, servers
from tests.helpers.schemas import PYDANTIC_FIELDS, pydantic_schema, random_schema

PAGE, LONGEST, VOCAB = 16, 96, 49_151
HELLO = [{"role": "user", "content": "Hello"}]
REASONING = {"reasoning_start_str": "<issue_start>", "reasoning_end_str": "<issue_closed>"}
START, END = 8, 10
# The server's template shows tools only after a system message.
WITH_TOOLS = [{"role": "system", "content": "Hi"}, *HELLO]
SHOW_TOOLS = "{% if tools and messages[0].role == 'system' %}{{ tools | length }}{% endif %}"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(smollm, tmp_path_factory):
    return servers.tiny_model(tmp_path_factory.mktemp("model"), smollm)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = f"--max-model-len {LONGEST} --max-num-seqs 8 --max-num-batched-tokens 32"
    flags += " --enable-auto-tool-choice --tool-call-parser hermes"
    template = SHOW_TOOLS + transformers.AutoTokenizer.from_pretrained(model).chat_template
    with servers.serving(
        model,
        tmp_path_factory.mktemp("server"),
        *flags.split(),
        f"--chat-template={template}",
        f"--reasoning-config={json.dumps(REASONING)}",
        environment={"VLLM_SERVER_DEV_MODE": "1"},
    ) as server:
        yield server


LENGTHS = st.sampled_from([0, 1, 2, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, LONGEST - 1, LONGEST])
COUNTS = st.sampled_from([0, 1, 20])
# None of these changes which token is the likeliest.
OPTIONS = {
    "prompt_logprobs": COUNTS,
    "echo": st.booleans(),
    "stream": st.booleans(),
    "seed": st.integers(-1, 2**63 - 1),
    "top_p": st.sampled_from([1e-9, 1]),
    "logit_bias": st.sampled_from([{}, {"0": 0}]),
    "stop": st.sampled_from([[], "\x00never"]),
    "cache_salt": st.just("salt"),
    "thinking_token_budget": st.just(LONGEST),
}
SAMPLES = st.sampled_from([{"temperature": 0}, {"temperature": 1, "top_k": 1, "n": 2}])


def tokens_by_choice(text, streamed):
    chunks = [text]
    if streamed:
        *chunks, done = (line.removeprefix("data: ") for line in text.split("\n\n") if line)
        assert done == "[DONE]"
    tokens = collections.defaultdict(list)
    for chunk in map(json.loads, chunks):
        if "error" in chunk:
            assert chunk["error"]["code"] == 400, chunk
            return None
        for choice in chunk["choices"]:
            tokens[choice["index"]] += choice.get("token_ids") or []
    return list(tokens.values())


def check(server, model, route, body, prompt):
    """A request that fits gets transformers' tokens, and any other a 400."""
    body |= {"model": "m", "ignore_eos": True, "return_token_ids": True}
    status, text = server.post(json.dumps(body).encode(), route)
    assert status in (200, 400), text
    choices = tokens_by_choice(text, body.get("stream")) if status == 200 else None
    count = body["max_tokens"]
    scores_only = count == 0 and body.get("echo") and "prompt" in body
    fits = prompt and (count or scores_only) and len(prompt) < LONGEST
    if not fits or (body.get("stream") and body.get("prompt_logprobs")):
        assert choices is None, text
        return None
    assert choices is not None and len(choices) == body.get("n", 1), text
    for tokens in choices if count else ():
        assert len(tokens) == min(count, LONGEST - len(prompt))
        models.assert_greedy(model, prompt, tokens)
    return None if body.get("stream") else json.loads(text)


@settings(phases=[Phase.generate], max_examples=100)
@given(
    length=LENGTHS,
    count=LENGTHS,
    options=st.fixed_dictionaries({}, optional=OPTIONS | {"logprobs": COUNTS}),
    samples=SAMPLES,
)
def test_completions_at_edge_lengths(server, model, length, count, options, samples):
    prompt = np.random.default_rng(0).integers(100, VOCAB, length).tolist()
    body = {"prompt": prompt, "max_tokens": count, **options, **samples}
    answer = check(server, model, "v1/completions", body, prompt)
    if answer and "prompt_logprobs" in options:
        first, *rows = answer["choices"][0]["prompt_logprobs"]
        given = [row[str(token)]["logprob"] for row, token in zip(rows, prompt[1:], strict=True)]
        expected = models.log_softmax(models.reference_logits(model, [prompt])[0])
        assert first is None
        models.assert_close(given, expected[range(length - 1), prompt[1:]])


@settings(phases=[Phase.generate], max_examples=80)
@given(
    words=st.sampled_from([0, 1, 2, 3, 18, 65, 66]),
    count=LENGTHS,
    options=st.fixed_dictionaries({}, optional=OPTIONS),
    scores=st.just({}) | st.fixed_dictionaries({"logprobs": st.just(True), "top_logprobs": COUNTS}),
    samples=SAMPLES,
)
def test_chat_at_edge_lengths(server, model, words, count, options, scores, samples):
    messages = [{"role": "user", "content": " a" * words}]
    _, tokenized = server.ask("tokenize", messages=messages)
    body = {"messages": messages, "max_tokens": count, **options, **scores, **samples}
    check(server, model, "v1/chat/completions", body, tokenized["tokens"])


@settings(phases=[Phase.generate], max_examples=40)
@given(words=st.sampled_from([0, 1, 2, 65, 66]), count=LENGTHS, stream=st.booleans())
def test_the_other_routes_agree_with_chat(server, words, count, stream):
    messages = [{"role": "user", "content": " a" * words + "b"}]
    status, chat = server.ask(
        "v1/chat/completions", messages=messages, max_tokens=count, temperature=0
    )
    bodies = {
        "v1/chat/completions/batch": {"messages": [messages] * 2, "max_tokens": count},
        "v1/messages": {"messages": messages, "max_tokens": count, "stream": stream},
        "v1/responses": {"input": messages, "max_output_tokens": count, "stream": stream},
    }
    for route, body in bodies.items():
        other, text = server.post(
            json.dumps(body | {"model": "m", "temperature": 0}).encode(), route
        )
        assert other in (200, 400) and '"code": 500' not in text, text
        if not body.get("stream"):
            assert other == status, text
            expected = chat["choices"][0]["message"]["content"] if status == 200 else ""
            assert json.dumps(expected, ensure_ascii=False)[1:-1] in text


@pytest.mark.exhaustive
def test_of_240_schemas_each_answer_is_valid_or_refused(server):
    with ThreadPoolExecutor(8) as clients:
        answers = clients.map(
            lambda seed: servers.answer_to_schema(server, random_schema(seed), seed),
            range(1000, 1240),
        )
        counts = collections.Counter(answers)
    print(counts)
    assert counts[True] > 120 and counts[False] > 20


@pytest.mark.parametrize(
    "name", ["HttpUrl", "multiple_of", "pattern with max_length", "bytes", "Path"]
)
def test_pydantics_models_as_answers_and_as_tool_calls_in_one_server(server, model, name):
    schema = pydantic_schema(PYDANTIC_FIELDS[name])
    assert any(servers.answer_to_schema(server, schema, seed) for seed in range(8))
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    frame = '<tool_call>{"name": "f", "arguments": {"value": "a:b"}}</tool_call>'
    quickly = dict.fromkeys(transformers.AutoTokenizer.from_pretrained(model).encode(frame), 8)
    for choice in "required", {"type": "function", "function": {"name": "f"}}:
        options = {"tools": tools, "tool_choice": choice, "logit_bias": quickly | {2: 20}}
        answers = (
            server.ask("v1/chat/completions", messages=WITH_TOOLS, seed=seed, **options)[1]
            for seed in range(20)
        )
        answers = (answer["choices"][0] for answer in answers)
        finished = next(a for a in answers if a["finish_reason"] != "length")
        (call,) = finished["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize(
    ("choice", "strict", "refused"),
    [
        ("required", True, True),
        ("required", None, True),
        ("required", False, False),
        ("auto", True, True),
        ("auto", None, False),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_refused_by_keyword(server, choice, strict, refused):
    tool = {"name": "f", "parameters": pydantic_schema(set[str]), "strict": strict}
    bodies = {
        "v1/chat/completions": {
            "messages": WITH_TOOLS,
            "tools": [{"type": "function", "function": tool}],
            "max_tokens": 1,
        },
        "v1/responses": {
            "input": WITH_TOOLS,
            "tools": [{"type": "function", **tool}],
            "max_output_tokens": 1,
        },
    }
    for route, body in bodies.items():
        status, answer = server.ask(route, tool_choice=choice, **body)
        assert (status, "uniqueItems" in str(answer.get("error"))) == (200 + 200 * refused, refused)


def test_what_the_chat_template_would_leave_out_is_refused(server):
    function = {"name": "f", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    anthropics = [{"name": "f", "input_schema": {"type": "object"}}]
    for route, name, body in [
        ("v1/chat/completions", "tools", {"messages": HELLO, "tools": tools}),
        ("v1/chat/completions", "documents", {"messages": HELLO, "documents": [{"text": "a"}]}),
        ("tokenize", "tools", {"messages": HELLO, "tools": tools}),
        ("v1/responses", "tools", {"input": HELLO, "tools": [{"type": "function", **function}]}),
        ("v1/messages", "tools", {"messages": HELLO, "tools": anthropics, "max_tokens": 1}),
    ]:
        status, answer = server.ask(route, **body)
        assert status == 400 and f"ignores {name}" in answer["error"]["message"], (route, answer)


def test_a_route_with_nothing_behind_it_names_the_remedy(server):
    _, stored = server.ask("v1/responses", input="a", store=True, max_output_tokens=1)
    variable = "VLLM_ENABLE_RESPONSES_API_STORE"
    for route, body, remedy in [
        ("v1/responses", {"input": "b", "previous_response_id": stored["id"]}, variable),
        (f"v1/responses/{stored['id']}/cancel", {}, variable),
        ("v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "Leave it out"),
        ("v1/responses", {"input": "a", "tool_choice": {"type": "allowed_tools"}}, "List only"),
        ("weight_checker", {"action": "checksum"}, "/weight_info"),
    ]:
        status, answer = server.ask(route, **body)
        assert status == 400 and remedy in answer["error"]["message"], route


def test_no_route_answers_an_empty_request_with_a_bare_500(server):
    with urllib.request.urlopen(f"{server.url}/openapi.json") as response:
        paths = json.load(response)["paths"]
    assert {"/sleep", "/reset_encoder_cache", "/get_world_size"} <= paths.keys()
    for path, methods in paths.items():
        for method in methods:
            status, text = server.post(b"{}" if method == "post" else None, path[1:])
            assert status < 500 or "requires a completed pause first" in text, (path, text)
        for undo in "wake_up", "resume", "shutdown_weight_transfer_engine":
            assert server.post(b"{}", undo)[0] == 200
    assert server.complete(prompt="a", max_tokens=1)


@pytest.mark.parametrize("options", [{"n": 2}, {"stream": True}])
def test_a_refusal_from_within_the_engine_reaches_the_client(server, options):
    body = {"prompt": "a", "structured_outputs": {"regex": r"a\d"}, "allowed_token_ids": [81]}
    _, text = server.post(json.dumps(body | options).encode())
    error = json.loads(text[text.index('{"error') :].partition("\n")[0])["error"]
    assert error["code"] == 400 and "allowed_token_ids" in error["message"]


def test_a_token_that_only_the_tokenizer_has(server, model):
    word = transformers.AutoTokenizer.from_pretrained(model).decode([VOCAB])
    messages = [{"role": "user", "content": word}]
    bodies = {
        "v1/completions": {"prompt": word},
        "v1/chat/completions": {"messages": messages},
        "v1/chat/completions/batch": {"messages": [HELLO, messages]},
        "v1/messages": {"messages": messages, "max_tokens": 1},
        "v1/responses": {"input": word},
        "generative_scoring": {"query": [5], "items": [[VOCAB]], "label_token_ids": [5, 6]},
    }
    for route, body in bodies.items():
        status, answer = server.ask(route, **body)
        assert status == 400 and "vocabulary" in str(answer), route


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/completions", {"prompt": ["a"] * 1500}),
        ("v1/chat/completions/batch", {"messages": [HELLO] * 1500}),
        ("generative_scoring", {"query": "a", "items": ["b"] * 1500, "label_token_ids": [5]}),
        ("invocations", {"prompt": [[5]] * 1500}),
    ],
)
def test_the_limit_on_prompts_holds_on_every_route(server, route, body):
    status, answer = server.ask(route, **body)
    assert status == 400 and "VLLM_MAX_N_SEQUENCES" in str(answer)


def test_a_thinking_budget(server):
    choice = server.complete(
        prompt=[START], thinking_token_budget=3, max_tokens=6, return_token_ids=True
    )
    assert choice["token_ids"].index(END) == 3


@pytest.mark.exhaustive
def test_anthropics_thinking(model, tmp_path):
    flags = "--max-model-len", "1100", f"--reasoning-config={json.dumps(REASONING)}"
    messages = [{"role": "user", "content": REASONING["reasoning_start_str"]}]
    with servers.serving(model, tmp_path, *flags, "--enforce-eager") as server:
        options = {"messages": messages, "max_tokens": 1030, "temperature": 0}
        thinking = {"type": "enabled", "budget_tokens": 1024}
        status, answer = server.ask("v1/messages", thinking=thinking, **options)
        _, chat = server.ask(
            "v1/chat/completions", thinking_token_budget=1024, return_token_ids=True, **options
        )
        _, unlimited = server.ask("v1/messages", **options)
    (choice,) = chat["choices"]
    assert status == 200 and END in choice["token_ids"][1010:1024]
    assert answer["content"][0]["text"] == choice["message"]["content"]
    assert answer["content"] != unlimited["content"]


def test_an_unknown_level_of_sleep_is_refused_and_the_server_goes_on(server):
    status, text = server.post(b"", "sleep?level=3")
    assert status == 400 and "level" in text
    assert server.complete(prompt="a", max_tokens=1)
