"""The Tunix run that the release began, and that the tests resume."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from tunix.sft import peft_trainer

from maxtext_vllm import TunixMaxTextAdapter

TOKENS = np.random.default_rng(0).integers(3, 32, (2, 12), np.int32)
SAVED_STEPS = 2


def _loss(model, tokens):
    logits, _ = model(tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def trainer_for(model, folder, steps):
    """Restores the newest checkpoint in `folder`, if there is one."""
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        checkpoint_root_directory=str(folder),
        checkpointing_options=ocp.CheckpointManagerOptions(max_to_keep=1),
    )
    # Momentum makes a step depend on the restored optimizer state.
    optimizer = optax.sgd(0.05, momentum=0.9)
    trainer = peft_trainer.PeftTrainer(TunixMaxTextAdapter(model), optimizer, config)
    return trainer.with_loss_fn(_loss)


def train(model, folder, steps):
    with jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp")):
        trainer_for(model, folder, steps).train([{"tokens": TOKENS}] * steps)
