"""The experts that transformers chooses for each token."""

import numpy as np
import torch

from tests.helpers import models


def reference_experts(folder, tokens):
    """`[tokens, layers, top_k]`, ascending."""
    model = models.reference_model(folder)
    rows = np.full((len(tokens), len(model.model.layers), model.config.num_experts_per_tok), -1)
    hooks = []
    for index, layer in enumerate(model.model.layers):

        def record(_, arguments, index=index):
            rows[:, index] = arguments[1].numpy()

        if experts := getattr(layer.mlp, "experts", None):
            hooks.append(experts.register_forward_pre_hook(record))
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(rows)


def assert_experts(folder, result, start=0):
    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids[:-1]]
    expected = reference_experts(folder, tokens)[start:]
    np.testing.assert_array_equal(np.sort(output.routed_experts), expected)
