"""Tunix's learner, with a mesh that spans two processes."""

import numpy as np
import pytest

from tests.helpers import hosts, models, rl
from tests.helpers.models import TOKENS

_STEP = """
import numpy as np
from tests.helpers import rl
folder, out = arguments
weights, completions = rl.one_grpo_step(folder)
np.savez(f"{out}/{rank}.npz", completions=completions, **weights)
"""

_SMALL_UPDATE = """
import numpy as np
from flax import nnx
from maxtext_vllm import MaxTextRollout
from tests.helpers import rl
from tests.helpers.models import TOKENS
folder, out = arguments
mesh = rl.mesh_of(range(4), (2, 2))
actor = rl.with_lora(rl.actor_of(folder, mesh=mesh, maxtext_config=rl.NARROW))
assert not any(x.is_fully_addressable for x in jax.tree.leaves(nnx.state(actor, nnx.LoRAParam)))
config = rl.rollout_config(seed=0, temperature=1.0, rollout_vllm_kwargs=rl.narrow_sampler())
rollout = MaxTextRollout(actor, None, mesh, config)
before = rollout.get_per_token_logps(TOKENS[:, :1], TOKENS[:, 1:])
rl.small_update(actor)
rollout.update_params(nnx.state(actor, nnx.LoRAParam))
after = rollout.get_per_token_logps(TOKENS[:, :1], TOKENS[:, 1:])
np.savez(f"{out}/{rank}.npz", before=before, after=after)
"""


@pytest.mark.slow
def test_a_grpo_step_gives_one_processs_weights(tmp_path):
    folder = models.copy_of("llama3.1", tmp_path / "m")
    models.write_tokenizer(folder)
    hosts.run_on_each(2, _STEP, folder, tmp_path)
    initial = rl.whole_weights(rl.actor_of(folder))
    expected, completions = rl.one_grpo_step(folder, devices=[0], shape=(1, 1))
    assert max(np.abs(expected[name] - initial[name]).max() for name in initial) > 1e-3
    for rank in 0, 1:
        found = np.load(tmp_path / f"{rank}.npz")
        assert found["completions"].tolist() == completions
        for name, weight in expected.items():
            models.assert_close(found[name], weight, 1e-5)


@pytest.mark.slow
def test_a_sampler_in_16_bits_follows_an_update_that_merging_would_lose(tiny_llama, tmp_path):
    hosts.run_on_each(2, _SMALL_UPDATE, tiny_llama, tmp_path)
    actor = rl.with_lora(rl.actor_of(tiny_llama, maxtext_config=rl.NARROW))
    rl.small_update(actor)
    logps = models.log_softmax(np.asarray(actor(TOKENS)[0]))
    expected = np.take_along_axis(logps[:, :-1], TOKENS[:, 1:, None], 2)[..., 0]
    for rank in 0, 1:
        found = np.load(tmp_path / f"{rank}.npz")
        assert np.abs(found["before"] - expected).max() > 1e-3
        assert np.abs(found["after"] - expected).max() < 1e-4
