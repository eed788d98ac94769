"""The command line. Each command's module is imported only when it runs, so `--help` is instant."""

import argparse
import importlib
import logging
import signal
import sys
from collections.abc import Sequence

from maxtext_vllm.errors import ConfigError, WeightsError

_MODEL = "a Hugging Face model's name, or a folder with a config.json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="maxtext-vllm", description="Tools for MaxText models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog="examples:\n" + "\n".join(f"  maxtext-vllm {name} {line}" for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def checkpoint_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--load-parameters-path",
            metavar="PATH",
            help="a MaxText checkpoint (a run, a step or its items), read for MODEL's weights",
        )
        parser.add_argument(
            "--model-name", metavar="NAME", help="MaxText's name, such as llama3.1-8b"
        )

    decode = command(
        "decode",
        "Complete one prompt.",
        "hf_model_name=HuggingFaceTB/SmolLM2-135M-Instruct prompt='Paris is' max_target_length=32",
        "hf_model_name=Qwen/Qwen3-8B model_name=qwen3-8b load_parameters_path=RUN",
        "hf_model_name=HuggingFaceTB/SmolLM2-135M-Instruct use_tunix=true use_chat_template=true",
        "hf_model_name=HuggingFaceTB/SmolLM2-135M-Instruct engine=maxengine num_streams=3",
    )

    decode.add_argument("--seed", type=int, help="the same as seed=")
    decode.add_argument(
        "--use_tunix", action="store_true", default=None, help="the same as use_tunix=true"
    )

    inspect = command(
        "inspect",
        "Describe a checkpoint from its metadata alone.",
        "gs://bucket/run",
        "RUN --write-config DIR model_name=llama3.1-8b rope_max_timescale=10000",
    )
    inspect.add_argument(
        "path", metavar="PATH", help="a MaxText checkpoint, a Hugging Face folder, or an adapter"
    )
    inspect.add_argument(
        "--write-config",
        metavar="DIR",
        help="write DIR/config.json, from the shapes and the run's settings",
    )
    inspect.add_argument("--force", action="store_true", help="replace an existing config.json")

    convert = command(
        "convert",
        "Convert Hugging Face weights to a MaxText checkpoint, or back.",
        "HuggingFaceTB/SmolLM2-135M OUT",
        "meta-llama/Llama-3.1-8B OUT --load-parameters-path RUN --model-name llama3.1-8b",
        "Qwen/Qwen3-8B OUT --to peft lora.lora_restore_path=RUN",
    )
    convert.add_argument("model", metavar="MODEL", help=_MODEL)
    convert.add_argument("out", metavar="OUT", help="the folder to write")
    checkpoint_options(convert)
    convert.add_argument(
        "--to",
        choices=("maxtext", "huggingface", "peft"),
        help="peft writes only the LoRA adapter, and the others merge it (default: the format "
        "that the weights are not in, or huggingface with an adapter)",
    )
    convert.add_argument(
        "--unscanned", action="store_true", help="write MaxText's scan_layers=false"
    )
    convert.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="default: each tensor's own, or float32 where rescaling would round it",
    )
    convert.add_argument(
        "--allow-other-logits",
        action="store_true",
        help="write for MaxText a model that it computes differently from transformers",
    )
    convert.add_argument("--force", action="store_true", help="replace OUT if it holds anything")

    verify = command(
        "verify",
        "Run a model dense, paged and in transformers; exit 1 if they disagree.",
        "HuggingFaceTB/SmolLM2-135M",
        "Qwen/Qwen3-0.6B --load-parameters-path RUN --model-name qwen3-0.6b",
    )
    verify.add_argument("model", metavar="MODEL", help=_MODEL)
    checkpoint_options(verify)
    verify.add_argument("--length", type=int, default=96, help="tokens to run (default: 96)")
    verify.add_argument(
        "--tolerance",
        type=float,
        help="the largest logit gap allowed, as a share of the logits' standard deviation "
        "(default: 0.001, or 0.1 where one side rounds to 16 bits)",
    )
    verify.add_argument(
        "--rollout",
        action="store_true",
        help="instead, sample through vLLM and score the samples with the Tunix trainer; the "
        "tolerance is then in nats (default: 0.001, or 0.5 with a 16-bit dtype=)",
    )
    verify.add_argument(
        "--no-transformers",
        action="store_true",
        help="skip transformers, as for a checkpoint trained on from MODEL's weights",
    )

    compile_ = command(
        "compile",
        "Compile a model's steps for GPUs or TPUs, on any machine; exit 1 if it does not fit.",
        "meta-llama/Llama-3.1-8B --topology h100-1",
        "Qwen/Qwen3-30B-A3B --topology v6e-8 --json ici_expert_parallelism=8",
        "Qwen/Qwen3-30B-A3B --topology h100-8 --train rl.num_generations=8",
    )
    compile_.add_argument("model", metavar="MODEL", help=_MODEL + "; no weights are read")
    compile_.add_argument(
        "--topology", required=True, help="such as h100-8, a100-1, v6e-4 or v5p-8"
    )
    compile_.add_argument(
        "--max-model-len", type=int, help="the longest sequence that must fit (default: up to 8192)"
    )
    compile_.add_argument("--max-num-seqs", type=int, help="default: 256")
    compile_.add_argument("--max-num-batched-tokens", type=int, help="default: 2048")
    compile_.add_argument(
        "--speculative-config",
        metavar="JSON",
        help="as for `vllm serve`: method, num_speculative_tokens and model",
    )
    compile_.add_argument(
        "--train", action="store_true", help="compile a step of train-rl, and take its settings"
    )
    compile_.add_argument("--json", action="store_true", help="print one JSON object")

    train_rl = command(
        "train-rl",
        "Train a model with GRPO, its variants or PPO, through Tunix. Run it again to resume.",
        "examples/train_rl/rl.yml base_output_directory=runs run_name=first",
        "rl.yml hf_model_name=Qwen/Qwen3-0.6B dataset_name=train.jsonl "
        "reward_functions_path=reward.py reward_functions=correct "
        "base_output_directory=runs run_name=first",
    )

    output = "base_output_directory=runs run_name=first"
    train_sft = command(
        "train-sft",
        "Train a model on conversations or texts. Run it again to resume.",
        f"hf_model_name=Qwen/Qwen3-0.6B dataset_name=chats.jsonl {output}",
    )
    train_dpo = command(
        "train-dpo",
        "Train a model on chosen and rejected replies. Run it again to resume.",
        f"hf_model_name=runs/sft dataset_name=pairs.jsonl {output}",
    )
    train_distill = command(
        "train-distill",
        "Train a model to predict as a teacher does. Run it again to resume.",
        "hf_model_name=Qwen/Qwen3-0.6B teacher_overrides.hf_model_name=Qwen/Qwen3-8B "
        f"dataset_name=prompts.jsonl distill_on_policy=true {output}",
    )
    trainers = train_rl, train_sft, train_dpo, train_distill
    for each in trainers:
        each.set_defaults(module="train")

    evaluate = command(
        "evaluate",
        "Score a model or a run on a dataset, with train-rl's rewards and settings.",
        "runs/counting examples/train_rl/rl.yml",
        "Qwen/Qwen3-0.6B dataset_name=test.jsonl reward_functions=reward.py:correct",
    )
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL + ", or a run")
    evaluate.add_argument("--completions", metavar="FILE", help="write each one there, as JSONL")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    command("doctor", "Show versions, devices, worker and kernels; exit 1 on a fault.", "")

    for each in (decode, inspect, convert, verify, compile_, *trainers, evaluate):
        each.add_argument(
            "settings",
            nargs="*",
            metavar="key=value",
            help="MaxText settings, optionally after a YAML file of them (docs/settings.md)",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = sys.argv[1:] if argv is None else list(argv)
    valued = [word for word in words if word.startswith("--use_tunix=")]  # As absl takes a flag.
    args, extra = parser.parse_known_args([word for word in words if word not in valued])
    extra += [word.removeprefix("--") for word in valued]
    # argparse leaves over the positional arguments that follow an option.
    for argument in extra:
        if argument.startswith("-") or "settings" not in args:
            parser.error(f"unrecognized argument: {argument.partition('=')[0]}")  # Never a token.
    args.settings = ["maxtext-vllm", *getattr(args, "settings", ()), *extra]
    log = logging.getLogger("maxtext_vllm")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that clean-up runs.
    try:
        module = importlib.import_module(f"{__package__}.{getattr(args, 'module', args.command)}")
        return int(module.run(args) or 0)
    except (ConfigError, WeightsError, OSError, ModuleNotFoundError) as error:
        print(f"maxtext-vllm {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
