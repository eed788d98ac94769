"""The TPU's kernels themselves, in the TPU interpreter. tpu_kernels.py has the checks."""

import pytest

from tests.helpers.checks import run_checks
from tests.helpers.models import slow_unless


@pytest.mark.parametrize(
    "checks",
    [
        slow_unless(False, "windows short_steps start_up_finds_unwritten_pages tpu7x"),
        slow_unless(False, "images delta_rule products eight_bit_activations"),
        slow_unless(False, "delta_attention hyper_connections"),
        slow_unless(False, "heads_of_64 latent_attention", in_ci=False),
        slow_unless(False, "full_attention positions_near_16_bits", in_ci=False),
        slow_unless(False, "latent_attention_in_float32 start_up_runs_every_kernel", in_ci=False),
    ],
)
def test_each_kernel_equals_its_twin(checks):
    run_checks("tests.backends.tpu_kernels", checks)
