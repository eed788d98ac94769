"""A `MaxEngine` with its parameters and state."""

import jax

from maxtext_vllm import MaxEngine, initialize

SMALL = {
    "dtype": "float32",
    "max_target_length": 64,
    "per_device_batch_size": 4,
    "prefill_chunk_size": 16,
    "use_chunked_prefill": True,
}


class Driver:
    pad_id = 0

    def __init__(self, folder, devices=1, **keys):
        config = initialize(hf_model_name=folder, **SMALL | keys)
        self.engine = MaxEngine(config, jax.devices()[:devices])
        self.params, self.state = self.engine.load_params(), self.engine.init_decode_state()
        self.pages = self.engine._model.pages

    def prefill(self, tokens, **options):
        given = {"params": self.params, "padded_tokens": tokens, "true_length": len(tokens)}
        return self.engine.prefill(**given | options)[0]

    def insert(self, prefix, slot):
        self.state = self.engine.insert(prefix, self.state, slot)

    def step(self, **options):
        """The new token of each slot that has one."""
        self.state, result = self.engine.generate(self.params, self.state, **options)
        return {slot: int(row[0]) for slot, row in enumerate(result.data) if row[1]}

    def complete(self, prefix, steps):
        self.insert(prefix, 0)
        return [prefix["tokens"].item(), *(self.step()[0] for _ in range(steps))]
