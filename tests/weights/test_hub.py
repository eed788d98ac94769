"""The real hub client, against a server on loopback that has a model and may be in trouble."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from maxtext_vllm import ConfigError, load_model
from maxtext_vllm.weights.hub import ModelFiles
from tests.helpers import models

COMMIT = "0" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A status for each file that is not to be served."""
    folder = models.copy_of("llama3.1", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7]}))
    statuses = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            status = statuses.get(file.name, 200 if file.exists() else 404)
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
        yield statuses
        server.shutdown()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "generation_config.json"])
def test_a_hub_in_trouble_has_not_said_that_a_file_is_absent(hub, name, status):
    hub[name] = status
    with pytest.raises(ConfigError, match=f"hub could not be reached for {name}"):
        load_model("org/model")


def test_what_is_cached_or_known_to_be_absent_needs_no_hub(hub):
    files = ModelFiles("org/model")
    assert 7 in files.end_tokens() and files.find("absent.json") is None
    hub |= dict.fromkeys(["config.json", "generation_config.json", "absent.json"], 503)
    assert 7 in files.end_tokens() and files.find("absent.json") is None
