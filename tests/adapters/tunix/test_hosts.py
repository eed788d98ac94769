"""Tunix's learner, with a mesh that spans two processes."""

import numpy as np
import pytest

from tests.helpers import hosts, models, rl

_STEP = """
import numpy as np
from tests.helpers import rl
folder, out = arguments
weights, completions = rl.one_grpo_step(folder)
np.savez(f"{out}/{rank}.npz", completions=completions, **weights)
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
