"""Who can reach a server. vLLM's own parser and application are built here, with no engine."""

import re
import unittest.mock

import pytest
from starlette.testclient import TestClient
from vllm.entrypoints.launchers import run_batch
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from maxtext_vllm import ConfigError
from tests.helpers.servers import routes_of

TASKS = "generate", "classify", "token_classify", "embed"


def parsed(*flags):
    return make_arg_parser(FlexibleArgumentParser()).parse_args(list(flags))


@pytest.mark.parametrize(
    ("flags", "variable", "host"),
    [
        ([], None, "127.0.0.1"),
        ([], "", "127.0.0.1"),
        (["--host", "0.0.0.0"], None, "0.0.0.0"),
        (["--api-key", "k"], None, None),
        ([], "k", None),
    ],
)
def test_with_neither_a_host_nor_a_key_it_is_loopback(flags, variable, host, monkeypatch):
    if variable is not None:
        monkeypatch.setenv("VLLM_API_KEY", variable)
    assert parsed(*flags).host == host


def test_a_batchs_metrics_are_on_loopback_too():
    parser = run_batch.make_arg_parser(FlexibleArgumentParser())
    for flags, host in ([], "127.0.0.1"), (["--host", "::"], "::"):
        arguments = parser.parse_args(["-i", "in", "-o", "out", *flags])
        assert arguments.host == arguments.url == host


@pytest.mark.parametrize("flags", [["--api-key", ""], ["--api-key", "k", "--grpc"]])
def test_a_key_that_would_guard_nothing_is_refused(flags):
    with pytest.raises(ConfigError, match="key"):
        parsed(*flags)


def test_an_empty_variable_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ConfigError, match="VLLM_API_KEY is empty"):
        parsed("--host", "0.0.0.0")


def client_of(*flags):
    arguments = parsed("--api-key", "one", "two", "--enable-scale-out", *flags)
    app = build_app(arguments, TASKS, unittest.mock.Mock())  # A model that can do everything.
    app.get("/a_later_route")(lambda: "reached")
    return TestClient(app, raise_server_exceptions=False)


@pytest.mark.parametrize("root", ["", "/proxy"])
def test_with_a_key_every_route_needs_it_but_three(root, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    client = client_of(*["--root-path", root] * bool(root))
    paths = {re.sub("{.*?}", "x", route.path) for route in routes_of(client.app.router)}
    assert {"/invocations", "/tokenize", "/classify", "/update_weights", "/sleep"} <= paths
    wrong = {"Authorization": "Bearer three"}
    reached = {
        path
        for path in paths
        for method in ("GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS")
        for headers in ({}, wrong)
        if client.request(method, root + path, headers=headers).status_code != 401
    }
    assert reached == {"/health", "/metrics", "/ping"}
    for key in "one", "two":
        answer = client.get(f"{root}/a_later_route", headers={"Authorization": f"Bearer {key}"})
        assert answer.json() == "reached"


def test_a_browsers_preflight_needs_no_key_and_reaches_no_route():
    client = client_of("--allowed-origins", '["http://localhost"]')
    client.app.options("/a_later_route")(lambda: "reached")
    headers = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    answer = client.options("/a_later_route", headers=headers)
    assert (answer.status_code, answer.text) == (200, "OK")
