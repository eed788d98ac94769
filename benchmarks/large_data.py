"""How long a run takes to read and check its dataset, and in how much memory, by its size."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import MODEL, downloaded, report

SIZES = 1000, 1_000_000
# All that a command does with its data before it loads the model.
_PROGRAM = """
import resource, sys, time
from maxtext_vllm.adapters.tunix.train.rl import inputs as rl_inputs
from maxtext_vllm.adapters.tunix.train.settings import rl, supervised
from maxtext_vllm.adapters.tunix.train.supervised.inputs import Inputs
start = time.monotonic()
if sys.argv[1] == "train-rl":
    settings, config = rl.read_settings(sys.argv[1:])
    inputs = rl_inputs.Inputs(settings, config)
    data = rl_inputs.load_data(settings, config, inputs.prompts)
    inputs.prepare(data.training.first, data.held_out)
else:
    Inputs(*supervised.read_settings(sys.argv[1], sys.argv[1:]))
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for n in range(count):
            question = (
                f"A shop has {n} pens, and sells {n % 97} of them. How many has it left? " * 3
            )
            chat = [{"role": "user", "content": question}]
            print(json.dumps({"prompt": chat, "answer": str(n - n % 97)}), file=file)


def main() -> None:
    found: dict[str, list[str]] = {"train-sft": [], "train-rl": []}
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(path := Path(folder, "rows.jsonl"), count)
            for name, cells in found.items():
                keys = [
                    f"hf_model_name={downloaded(MODEL)}",
                    f"dataset_name={path}",
                    "batch_size=10",
                ]
                keys += [f"num_batches={count * 9 // 100}"] if name == "train-rl" else []
                output = subprocess.check_output([sys.executable, "-c", _PROGRAM, name, *keys])
                seconds, peak = map(float, output.split()[-2:])
                cells.append(f"{seconds:.0f} s, {peak:,.0f} MiB")
    report(["", *(f"{count:,} rows" for count in SIZES)], [[k, *v] for k, v in found.items()])


if __name__ == "__main__":
    main()
