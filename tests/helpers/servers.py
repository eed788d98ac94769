"""A real `vllm serve` on loopback, with the TPU variables unset and its connections watched."""

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from maxtext_vllm.utils.host import cache_dir

VLLM = shutil.which("vllm", path=Path(sys.executable).parent) or "vllm"
WATCH = str(Path(__file__).parent / "watch")
FEW_SHAPES = "--max-model-len 128 --max-num-seqs 4 --max-num-batched-tokens 32".split()


@dataclasses.dataclass
class Server:
    url: str
    process: subprocess.Popen
    folder: Path
    key: str | None = None

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def post(self, body, route="v1/completions"):
        """The status and the text that these bytes get."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        request = urllib.request.Request(f"{self.url}/{route}", body, headers)
        try:
            with urllib.request.urlopen(request, timeout=300) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def ask(self, route, **fields):
        """The status and the parsed answer."""
        status, text = self.post(json.dumps({"model": "m", **fields}).encode(), route)
        return status, json.loads(text)

    def complete(self, **fields):
        status, text = self.post(json.dumps({"model": "m", "temperature": 0, **fields}).encode())
        assert status == 200, text
        return json.loads(text)["choices"][0]

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        lines = [x for x in lines if all(f'{key}="{label}"' in x for key, label in labels.items())]
        (line,) = (line for line in lines if line.startswith(f"vllm:{name}{{"))
        return float(line.rpartition(" ")[2])

    @property
    def processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    @property
    def watched(self):
        return (self.folder / "watch.log").read_text()


def routes_of(router):
    for route in router.routes:
        inner = getattr(route, "original_router", None)
        yield from routes_of(inner) if inner else [route]


def watched_environment(folder):
    kept = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("TPU_", "VLLM_", "JAX_NUM_", "JAX_SKIP_", "XLA_"))
    }
    path = os.pathsep.join([str(WATCH), *filter(None, [kept.get("PYTHONPATH")])])
    ours = {"PYTHONPATH": path, "WATCH_LOG": str(folder / "watch.log"), "HF_HUB_OFFLINE": "1"}
    return kept | ours | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def tiny_model(folder, tokenizer_folder, poison=None):
    """Two layers, with SmolLM2's tokenizer, less its last token. `poison` embeds as NaN."""
    from safetensors.numpy import load_file, save_file

    from tests.helpers import models

    models.random_model(folder, "llama", vocab_size=49_151, eos_token_id=2)
    tensors = load_file(folder / "model.safetensors")
    if poison is not None:
        tensors["model.embed_tokens.weight"][poison] = float("nan")
        tensors["lm_head.weight"][poison] = 0
    save_file(tensors, folder / "model.safetensors")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(f"{tokenizer_folder}/{name}", folder / name)
    return folder


@contextlib.contextmanager
def serving(model, folder, *flags, environment=None, vllm=VLLM, ready=True, host="127.0.0.1"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        vllm,
        "serve",
        str(model),
        *(["--host", host] if host else []),
        "--port",
        str(port),
        "--served-model-name",
        "m",
        *flags,
    ]
    with (folder / "server.log").open("w") as log:
        variables = watched_environment(folder) | _unless_real(model) | (environment or {})
        # As a terminal would start it: in its own process group, and not deaf to Ctrl-C, as the
        # children of a background job are.
        command = ["env", "--default-signal=INT", *command]
        process = subprocess.Popen(
            command, env=variables, cwd=folder, stdout=log, stderr=log, process_group=0
        )
    server = Server(f"http://127.0.0.1:{port}", process, folder, variables.get("VLLM_API_KEY"))
    try:
        if ready:
            await_health(server)
        yield server
    finally:
        children = server.processes[1:] if process.poll() is None else []
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()
        left = kill_survivors(children)
    assert not left, "SIGTERM left processes behind"


def _unless_real(model):
    """A tiny model is compiled as in the tests' own process, whose programs it may then share."""
    weights = sum(file.stat().st_size for file in Path(model).rglob("*") if file.is_file())
    return {"XLA_FLAGS": os.environ["XLA_FLAGS"]} if 0 < weights < 50e6 else {}


def kill_survivors(processes, patience=10):
    _, left = psutil.wait_procs(processes, timeout=patience)
    left = [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    for each in left:
        each.kill()
    return left


def await_health(server):
    deadline = time.monotonic() + 600
    while True:
        assert server.process.poll() is None and time.monotonic() < deadline, server.log
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{server.url}/health")
        time.sleep(0.1)


_RAY = """
import sys, ray
context = ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextlib.contextmanager
def local_ray(folder):
    """A one-node Ray on loopback. Gives the variables with which a process joins it."""
    # Without this file Ray asks cloud metadata servers; without the switch, it probes for its IP.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(folder),
        "MAXTEXT_VLLM_CACHE": str(cache_dir().parent),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # Or other tests would starve its workers.
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = watched_environment(folder) | variables
    with subprocess.Popen([sys.executable, "-c", _RAY], env=environment, **pipes) as process:
        yield variables | {"RAY_ADDRESS": process.stdout.readline().strip()}


# Quotes, brackets and the end token, so that a model with random weights ends its JSON.
CLOSING = {"2": 20, "18": 9, "28": 6, "77": 9, "109": 9}


def answer_to_schema(server, schema, seed):
    """True for a finished answer, which must be valid; False for a 400; None if it ran on."""
    import jsonschema

    status, answer = server.ask(
        "v1/completions",
        prompt="JSON:",
        seed=seed,
        max_tokens=50,
        logit_bias=CLOSING,
        structured_outputs={"json": schema},
    )
    if status != 200:
        assert status == 400, answer
        return False
    (choice,) = answer["choices"]
    if choice["finish_reason"] == "length":
        return None
    jsonschema.Draft202012Validator(schema).validate(json.loads(choice["text"]))
    return True
