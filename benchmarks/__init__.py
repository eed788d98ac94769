"""Run each as `./run python -m benchmarks.NAME`. Every figure is a ratio within one run."""

from tests.helpers import offline

offline.apply()
