"""Decode with 4-bit weights, through vLLM, against llama.cpp's Q4_0. Prefill is left out.

Both have the same codes, with a 16-bit scale for every 32, and an 8-bit table that is also the
output head. Both round activations to 8 bits.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.common import MODELS, downloaded, report, spread, timed
from benchmarks.workloads import NEW_TOKENS, Workload

GROUP = 32
PROMPT = 128


def write_int4(model: str, folder: Path) -> None:
    """Rounded as Q4_0 is, with each group's largest number at -8. compressed-tensors packs it."""
    import torch
    from compressed_tensors.compressors import pack_to_int32
    from safetensors.torch import load_file, save_file

    source = downloaded(model)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source, "model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        groups = weight.float().reshape(len(weight), -1, GROUP)
        scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
        # In its order of operations, which decides the many ties among 16-bit weights.
        codes = (groups * (1 / scales) + 8.5).floor().clamp(0, 15).to(torch.int8) - 8
        tensors[f"{name}_packed"] = pack_to_int32(codes.reshape(weight.shape), 4)
        tensors[f"{name}_scale"] = scales[..., 0].half()
        tensors[f"{name}_shape"] = torch.tensor(weight.shape)
    save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP}
    values = json.loads((folder / "config.json").read_text())
    values["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    (folder / "config.json").write_text(json.dumps(values))


def main() -> None:
    from vllm import LLM, SamplingParams

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[-1])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--llama-cpp", type=Path, required=True, help="as for `throughput`")
    args = parser.parse_args()
    gguf = llama_cpp.gguf(args.llama_cpp, args.model, "q4_0")
    rng = np.random.default_rng(0)

    def seconds(llm: LLM, sequences: int, tokens: int) -> float:
        prompts = rng.integers(100, 30_000, (sequences, PROMPT)).tolist()
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        params = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
        llm.generate(requests, params, use_tqdm=False)  # Fills the prefix cache.
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return timed(lambda: llm.generate(requests, params, use_tqdm=False))

    def ours(llm: LLM, sequences: int) -> float:
        decoding = seconds(llm, sequences, NEW_TOKENS) - seconds(llm, sequences, 1)
        return sequences * (NEW_TOKENS - 1) / decoding

    def theirs(sequences: int, flash: str) -> float:
        workload = Workload(sequences, PROMPT)
        return llama_cpp.rate(args.llama_cpp, gguf, workload, ["-fa", flash], decode_only=True)

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_int4(args.model, Path(folder))
        settings = {"maxtext_config": {"quantize_activations": True}}
        llm = LLM(folder, quantization="int8", additional_config=settings)
        for count in args.sequences:
            flash = max((theirs(count, flash), flash) for flash in ("on", "off"))[1]
            turns = [(ours(llm, count), theirs(count, flash)) for _ in range(args.rounds)]
            our_rates, their_rates = map(list, zip(*turns, strict=True))
            ratio = statistics.median(our_rates) / statistics.median(their_rates)
            rows.append([str(count), spread(our_rates), spread(their_rates), f"{ratio:.2f}x"])
    report(["Sequences", "Ours", "llama.cpp Q4_0", "Ratio"], rows, Path(args.model).name)
    for process in multiprocessing.active_children():  # vLLM's, which this one's end would await.
        process.terminate()


if __name__ == "__main__":
    main()
