import pytest

from maxtext_vllm.adapters.tunix.train.rl.cluster import Cluster
from tests.helpers.rl_inputs import refusal, task, weightless  # noqa: F401


@pytest.fixture
def batches(monkeypatch):
    """What the trainer is given, each with the figures that the loss reports for it."""
    seen = []
    update = Cluster.update_actor

    def watched(self, given, *rest):
        update(self, given, *rest)
        buffered = self.actor_trainer._prev_buffered_train_metrics.additional_metrics
        seen.append((*given, {name: values[0] for name, (values, _) in buffered.items()}))

    monkeypatch.setattr(Cluster, "update_actor", watched)
    return seen
