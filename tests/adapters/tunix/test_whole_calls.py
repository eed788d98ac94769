"""A rollout under Ctrl-C, and on a mesh that spans hosts."""

import itertools
import random
import socket
import subprocess
import sys
import time

import pytest
from flax import nnx

from maxtext_vllm import MaxTextRollout
from tests import interrupts, rl

CONFIG = rl.rollout_config(seed=3, max_tokens_to_generate=24)
PROMPTS = rl.PROMPTS * 3  # More than run at once.


def sampled(rollout):
    output = rollout.generate(None, CONFIG, prompt_token_ids=PROMPTS)
    return [row.tolist() for row in output.tokens]


def test_an_interrupted_call_is_aborted_and_its_repeat_is_the_same(tiny_llama):
    actor = rl.actor_of(tiny_llama)
    calm, rollout = (MaxTextRollout(actor, None, None, CONFIG) for _ in range(2))
    rng = random.Random(0)
    count = 0
    while count < 20:
        start = time.perf_counter()
        expected = sampled(calm)
        output = None
        for delay in rng.uniform(0, time.perf_counter() - start), 600:
            try:
                with interrupts.after(delay):
                    output = output or rollout.generate(None, CONFIG, prompt_token_ids=PROMPTS)
            except KeyboardInterrupt:
                count += 1
        assert [row.tolist() for row in output.tokens] == expected
    assert not rollout._llm.llm_engine.has_unfinished_requests()


def test_an_interrupted_sync_leaves_the_old_weights_or_the_new(tiny_llama):
    old, new = rl.actor_of(tiny_llama), rl.actor_of(tiny_llama)
    rl.perturb(new)
    rollout = MaxTextRollout(old, None, None, rl.rollout_config())
    moments = [*map(interrupts.after, (0.001, 0.003, 0.01)), *map(interrupts.at_line, range(1, 16))]
    for moment, actor in zip(moments, itertools.cycle([new, old])):
        state = nnx.state(actor)
        try:
            with moment:
                rollout.update_params(state)
        except KeyboardInterrupt:
            assert min(rl.gap(rollout, old), rl.gap(rollout, new)) < 1e-4


_TWO_HOSTS = """
import sys, jax, numpy as np, pytest
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
from tunix.rl.rollout.base_rollout import RolloutConfig
from maxtext_vllm import ConfigError, MaxTextRollout
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",))
with pytest.raises(ConfigError, match="spans hosts"):
    MaxTextRollout(None, None, mesh, RolloutConfig())
"""


@pytest.mark.slow
def test_hosts_may_not_each_draw_their_own_seeds():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, "-c", _TWO_HOSTS, address, rank]) for rank in "01"]
    assert [host.wait(300) for host in hosts] == [0, 0]
