"""Write tiny ground-truth checkpoints and logits with the real MaxText 0.2.7, on CPU.

  python make.py --seed 0 --variant a --out DIR [NAME ...]

Each fixture is a random transformers model (hf/), converted by MaxText's own to_maxtext
(scanned/0/items, unscanned/0/items), loaded back from disk by MaxText's from_pretrained and run
(expected.npz). maxtext.json holds the model name and overrides, check.json the measurements.
llama3.1-train, -sft and -rl start from llama3.1 and hold what the trainers write (checkpoints/).
Every stage is a process of its own, as the converter wants 16 simulated devices and the rest one.
"""

import argparse
import copy
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

VOCAB, BATCH, LENGTH = 256, 2, 48
BOTH, SCANNED = ("scanned", "unscanned"), ("scanned",)


def spec(model_name, layouts, emb, heads, kv, head_dim, mlp, layers, **more):
    return SimpleNamespace(
        model_name=model_name,
        layouts=layouts,
        emb=emb,
        heads=heads,
        kv=kv,
        head_dim=head_dim,
        mlp=mlp,
        layers=layers,
        **more,
    )


# `layers` counts transformers layers. heads * head_dim never equals emb, so a transpose shows.
VARIANTS = {
    "a": {
        "llama3.1": spec("llama3.1-8b", BOTH, 48, 4, 2, 16, 56, 3),
        "qwen3": spec("qwen3-0.6b", BOTH, 48, 4, 2, 16, 80, 3, tied=True),
        "qwen2.5": spec("qwen2.5-7b", SCANNED, 48, 4, 2, 16, 80, 3),
        "gemma3": spec("gemma3-4b", BOTH, 32, 8, 4, 8, 24, 14, window=16),
        "gemma2": spec("gemma2-2b", SCANNED, 48, 4, 2, 16, 80, 6, window=16),
        "mixtral": spec("mixtral-8x7b", SCANNED, 48, 4, 2, 16, 40, 3, experts=5, top=2),
        "qwen3-moe": spec("qwen3-30b-a3b", SCANNED, 48, 4, 2, 16, 24, 3, experts=8, top=3),
        "gpt-oss": spec("gpt-oss-20b", SCANNED, 32, 4, 2, 16, 24, 6, experts=5, top=2, window=16),
        "deepseek3": spec(
            "deepseek3-671b", SCANNED, 48, 4, 4, 16, 80, 5, experts=8, top=3, dense=2, moe_mlp=16
        ),
    },
}
TRAINED = ("llama3.1-train", "llama3.1-sft", "llama3.1-rl")

# How expected.npz is computed. None of these changes the architecture.
RUN = dict(
    attention="dot_product",
    dtype="float32",
    weight_dtype="float32",
    matmul_precision="highest",
    float32_qk_product=True,
    float32_logits=True,
    logits_dot_in_fp32=True,
    activations_in_float32=True,
    sparse_matmul=False,
    megablox=False,
    per_device_batch_size=BATCH,
    max_target_length=LENGTH,
    max_prefill_predict_length=8,
    skip_jax_distributed_system=True,
    log_config=False,
)


def describe(name, s):
    """Returns (transformers config class name, its arguments, MaxText overrides)."""
    hf = dict(
        vocab_size=VOCAB,
        hidden_size=s.emb,
        num_attention_heads=s.heads,
        num_key_value_heads=s.kv,
        head_dim=s.head_dim,
        intermediate_size=s.mlp,
        num_hidden_layers=s.layers,
        rms_norm_eps=1e-6,
        max_position_embeddings=131072,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=None,
    )
    mt = dict(
        override_model_config=True,
        vocab_size=VOCAB,
        base_emb_dim=s.emb,
        base_num_query_heads=s.heads,
        base_num_kv_heads=s.kv,
        head_dim=s.head_dim,
        base_mlp_dim=s.mlp,
        base_num_decoder_layers=s.layers,
    )

    def rope(theta, kind="default", **more):
        return dict(rope_type=kind, rope_theta=float(theta), **more)

    if hasattr(s, "experts"):
        hf.update(num_experts_per_tok=s.top)
        mt.update(
            num_experts=s.experts,
            num_experts_per_tok=s.top,
            base_moe_mlp_dim=getattr(s, "moe_mlp", s.mlp),
        )
    if hasattr(s, "window"):
        hf.update(sliding_window=s.window)
        mt.update(sliding_window_size=s.window)
    if name == "llama3.1":
        cls = "LlamaConfig"
        hf.update(
            rms_norm_eps=1e-5,
            rope_parameters=rope(
                5e5,
                "llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=8192,
            ),
        )
    elif name == "qwen3":
        cls = "Qwen3Config"
        hf.update(tie_word_embeddings=s.tied, rope_parameters=rope(1e6))
    elif name == "qwen2.5":
        cls = "Qwen2Config"
        hf.update(rope_parameters=rope(1e6))
    elif name == "gemma3":
        cls = "Gemma3TextConfig"
        hf.update(
            tie_word_embeddings=True,
            query_pre_attn_scalar=s.emb // s.heads if s.model_name == "gemma3-27b" else s.head_dim,
            rope_parameters=dict(
                full_attention=rope(1e6, "linear", factor=8.0), sliding_attention=rope(1e4)
            ),
        )
    elif (
        name == "gemma2"
    ):  # Caps low enough to bite. One MaxText layer is a local and a global layer.
        cls = "Gemma2Config"
        hf.update(
            tie_word_embeddings=True,
            query_pre_attn_scalar=s.head_dim,
            rope_parameters=rope(1e4),
            attn_logit_softcapping=5.0,
            final_logit_softcapping=8.0,
        )
        mt.update(
            base_num_decoder_layers=s.layers // 2,
            attn_logits_soft_cap=5.0,
            final_logits_soft_cap=8.0,
        )
    elif name == "mixtral":
        cls = "MixtralConfig"
        hf.update(rms_norm_eps=1e-5, num_local_experts=s.experts, rope_parameters=rope(1e6))
    elif name == "qwen3-moe":  # 1e7 is the theta in MaxText's qwen3-30b-a3b.yml.
        cls = "Qwen3MoeConfig"
        hf.update(
            num_experts=s.experts,
            moe_intermediate_size=s.mlp,
            norm_topk_prob=True,
            rope_parameters=rope(1e7),
        )
    elif name == "gpt-oss":
        cls = "GptOssConfig"
        hf.update(
            rms_norm_eps=1e-5,
            num_local_experts=s.experts,
            rope_parameters=rope(
                15e4,
                "yarn",
                factor=32.0,
                beta_fast=32.0,
                beta_slow=1.0,
                truncate=False,
                original_max_position_embeddings=4096,
            ),
        )
    elif name == "deepseek3":
        cls = "DeepseekV3Config"
        mla = dict(
            q_lora_rank=28, kv_lora_rank=20, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=10
        )
        del hf["head_dim"], mt["head_dim"]
        hf.update(
            mla,
            n_routed_experts=s.experts,
            moe_intermediate_size=s.moe_mlp,
            first_k_dense_replace=s.dense,
            n_shared_experts=1,
            n_group=4,
            topk_group=2,
            routed_scaling_factor=2.5,
            norm_topk_prob=True,
            max_position_embeddings=163840,
            rope_parameters=rope(
                1e4,
                "yarn",
                factor=40.0,
                beta_fast=32.0,
                beta_slow=1.0,
                mscale=1.0,
                mscale_all_dim=1.0,
                original_max_position_embeddings=4096,
            ),
        )
        mt.update(mla, first_num_dense_layers=s.dense, n_routing_groups=4, topk_routing_group=2)
    return cls, hf, mt


def random_tensor(rng, name, key, shape):
    x = rng.standard_normal(shape)
    if "norm" in key:  # Gemma stores scale - 1.
        return rng.uniform(0.5, 1.5, shape) - name.startswith("gemma")
    if key.endswith("sinks"):
        return 1 + x
    if key.endswith("e_score_correction_bias"):
        return 0.15 * x
    if key.endswith("bias"):
        return 0.4 * x
    if "embed_tokens" in key:
        return 0.3 * x
    if (
        name == "gpt-oss" and ".experts." in key
    ):  # [expert, in, out]; large enough to reach the clamp at 7.
        return x / np.sqrt(shape[1]) * (4 if "gate_up" in key else 0.1)
    return x / np.sqrt(shape[-1]) * (2 if "lm_head" in key else 1)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def drop_local_paths(folder, prefix):
    """Orbax puts the absolute path into each commit_success.txt. Nothing else is edited."""
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text(marker.read_text().replace(f"{prefix}/", ""))


def maxtext_argv(meta, **more):
    import maxtext

    values = {
        "model_name": meta["model_name"],
        **meta["overrides"],
        **meta["run_overrides"],
        **more,
    }
    return [
        "maxtext",
        str(Path(maxtext.__file__).parent / "configs/base.yml"),
        *(f"{k}={v}" for k, v in values.items()),
    ]


def stage_convert(args, name, folder):
    import torch
    import transformers
    from maxtext.checkpoint_conversion import to_maxtext
    from safetensors.numpy import load_file, save_file

    gc.freeze()  # The converter runs gc.collect() once per tensor.
    s = VARIANTS[args.variant][name]
    cls, hf_args, overrides = describe(name, s)
    config = getattr(transformers, cls)(**hf_args)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    rng = np.random.default_rng([args.seed, zlib.crc32(name.encode())])
    for key, tensor in sorted(model.state_dict().items()):
        if not (key == "lm_head.weight" and config.tie_word_embeddings):
            tensor.copy_(torch.from_numpy(random_tensor(rng, name, key, tuple(tensor.shape))))
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "hf")
    (folder / "hf/generation_config.json").unlink(missing_ok=True)
    (folder / "hf/model.safetensors").chmod(0o644)
    meta = dict(
        model_name=s.model_name,
        overrides=overrides,
        run_overrides=RUN,
        checkpoints={
            k: dict(load_parameters_path=f"{k}/0/items", scan_layers=k == "scanned")
            for k in s.layouts
        },
    )
    write_json(folder / "maxtext.json", meta)

    with tempfile.TemporaryDirectory() as tmp:
        source = folder / "hf"
        if (
            name == "gemma3"
        ):  # The converter knows only the multimodal model's config and tensor names.
            config, source = transformers.Gemma3Config(text_config=config.to_dict()), Path(tmp)
            tensors = load_file(folder / "hf/model.safetensors")
            save_file(
                {k.replace("model.", "model.language_model.", 1): v for k, v in tensors.items()},
                source / "model.safetensors",
            )
        # The one patch to MaxText: it ignores config.json and looks up a built-in full-size config.
        to_maxtext.HF_MODEL_CONFIGS[s.model_name] = config
        for layout in s.layouts:
            # Both forms that the converter writes: 16 shards, and whole numpy arrays (only without
            # lazy loading). Gemma 3's many small tensors would pass 1 MB in 16 shards.
            sharded = layout == "scanned" and name != "gemma3"
            to_maxtext.main(
                maxtext_argv(
                    meta, base_output_directory=folder / layout, scan_layers=layout == "scanned"
                ),
                hf_model_path=str(source),
                save_dtype="float32",
                lazy_load_tensors=sharded,
                simulated_cpu_devices_count=16 if sharded else 1,
            )
    drop_local_paths(folder, folder)


def maxtext_logits(meta, folder, checkpoint, tokens, **more):
    import jax
    from flax import linen, nnx
    from maxtext.configs import pyconfig
    from maxtext.utils import model_creation_utils

    config = pyconfig.initialize(
        maxtext_argv(
            meta,
            load_parameters_path=folder / checkpoint["load_parameters_path"],
            scan_layers=checkpoint["scan_layers"],
            **more,
        )
    )
    model, mesh = model_creation_utils.from_pretrained(config)
    state = {
        "/".join(map(str, path)): f"{type(v).__name__} {list(v.shape)}"
        for path, v in nnx.to_flat_state(nnx.state(model))
    }
    positions = np.tile(np.arange(LENGTH, dtype=np.int32), (BATCH, 1))
    with (
        jax.set_mesh(mesh),
        linen.logical_axis_rules(config.logical_axis_rules),
        jax.default_matmul_precision("highest"),
    ):
        logits = nnx.jit(lambda m, *a: m(*a, enable_dropout=False))(
            model, tokens, positions, np.ones_like(tokens)
        )
    assert logits.dtype == np.float32 and np.isfinite(logits).all()
    return np.asarray(logits), state


def compare_with_transformers(name, folder, tokens, logits):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "hf",
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info

    def distance(model, other):
        return float(
            np.abs(
                model(torch.from_numpy(tokens).long(), use_cache=False).logits.numpy() - other
            ).max()
        )

    check = dict(max_abs_diff_vs_transformers=distance(model, logits))
    if model.config.tie_word_embeddings:
        # MaxText rounds a tied table to bfloat16 for the output head, and the converter scales
        # Gemma 3's table by a bfloat16 sqrt(emb). Do the same to transformers and compare again.
        twin, root, scale = copy.deepcopy(model), model.config.hidden_size**0.5, 1.0
        if name.startswith("gemma"):
            scale = (
                torch.tensor(root).to(torch.bfloat16 if name == "gemma3" else torch.float32).item()
            )
            twin.model.embed_tokens.embed_scale.fill_(scale)
        head = (twin.lm_head.weight * scale).bfloat16().float()
        twin.lm_head.weight = torch.nn.Parameter(head / root if name.startswith("gemma") else head)
        check["max_abs_diff_vs_transformers_with_maxtext_bf16_rounding"] = distance(twin, logits)

    # Does every tensor matter? Flatten each to its mean (biases to zero) and watch the logits.
    base, moves = model(torch.from_numpy(tokens).long(), use_cache=False).logits.numpy(), {}
    for key, tensor in model.state_dict().items():
        kept = tensor.clone()
        tensor.fill_(0 if key.endswith("bias") else kept.mean())
        moves[key] = distance(model, base)
        tensor.copy_(kept)
    weakest = min(moves, key=moves.get)
    return dict(check, least_influential_tensor=weakest, its_effect_on_logits=moves[weakest])


def stage_forward(args, name, folder):
    meta = json.loads((folder / "maxtext.json").read_text())
    tokens = np.random.default_rng([args.seed, 1]).integers(
        0, VOCAB, (BATCH, LENGTH), dtype=np.int32
    )
    runs = {k: maxtext_logits(meta, folder, c, tokens) for k, c in meta["checkpoints"].items()}
    logits = runs["scanned"][0]
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)
    check = dict(logits_std=float(logits.std()))
    if "unscanned" in runs:
        check["max_abs_diff_scanned_vs_unscanned"] = float(
            np.abs(runs["unscanned"][0] - logits).max()
        )
    if (folder / "hf").exists():
        check.update(compare_with_transformers(name, folder, tokens, logits))
    print("RESULT", name, json.dumps(check), flush=True)
    write_json(folder / "check.json", dict(check, nnx_state={k: v[1] for k, v in runs.items()}))


def export_to_transformers(meta, folder, start):
    """Writes hf/ with MaxText's to_huggingface, which insists on a tokenizer."""
    import tokenizers
    import transformers
    from maxtext.checkpoint_conversion import to_huggingface

    with tempfile.TemporaryDirectory() as tmp:
        words = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({str(i): i for i in range(VOCAB)}, unk_token="0")
        )
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
            f"{tmp}/tokenizer"
        )
        to_huggingface.FLAGS(["maxtext", f"--hf_model_path={tmp}/tokenizer"])
        to_huggingface.HF_MODEL_CONFIGS[meta["model_name"]] = (
            transformers.AutoConfig.from_pretrained(start / "hf")
        )
        to_huggingface.main(
            maxtext_argv(
                meta,
                base_output_directory=f"{tmp}/hf",
                scan_layers=True,
                load_parameters_path=folder
                / meta["checkpoints"]["scanned"]["load_parameters_path"],
            )
        )
        (folder / "hf").mkdir()
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(Path(tmp, "hf", file), folder / "hf" / file)


def stage_train(args, name, folder):
    """Three optimiser steps on synthetic data from llama3.1; for -rl, a save and no steps."""
    from maxtext.configs import pyconfig

    start = args.out / "llama3.1"
    meta = json.loads((start / "maxtext.json").read_text())
    with tempfile.TemporaryDirectory() as tmp:
        argv = maxtext_argv(
            meta,
            base_output_directory=tmp,
            load_parameters_path=start / "scanned/0/items",
            scan_layers=True,
            run_name="run",
            steps=3,
            dataset_type="synthetic",
            learning_rate=0.01,
            async_checkpointing=False,
            enable_tensorboard=False,
            enable_goodput_recording=False,
            monitor_goodput=False,
        )
        run = Path(tmp, "run")
        steps, item = run / "checkpoints", "model_params"
        if name.endswith("train"):
            from maxtext.trainers.pre_train import train

            train.main(argv)
            item = "items"
        elif name.endswith("sft"):
            from maxtext.trainers.post_train.sft import train_sft

            argv[1] = str(Path(argv[1]).parent / "post_train/sft.yml")
            train_sft.train(
                pyconfig.initialize(argv)
            )  # train_sft.main fails on synthetic data: unhashable config.
        else:  # No rollouts: the model is wrapped and saved as train_rl does it.
            from maxtext.utils import model_creation_utils
            from tunix.sft import checkpoint_manager

            model, _ = model_creation_utils.from_pretrained(
                pyconfig.initialize(argv), wrap_with_tunix_adapter=True
            )
            steps /= "actor"
            manager = checkpoint_manager.CheckpointManager(str(steps))
            manager.save(1, model, force=True)
            manager.close()
        last = max((p for p in steps.iterdir() if p.name.isdigit()), key=lambda p: int(p.name))
        drop_local_paths(last, run)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(last, folder / last.relative_to(run))
    meta["checkpoints"] = dict(
        scanned=dict(load_parameters_path=f"{last.relative_to(run)}/{item}", scan_layers=True)
    )
    write_json(folder / "maxtext.json", meta)
    export_to_transformers(meta, folder, start)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--variant", choices=VARIANTS, required=True)
    parser.add_argument("--out", type=lambda p: Path(p).resolve(), required=True)
    parser.add_argument(
        "--stage",
        choices=["convert", "train", "forward"],
        help="run this stage only, in this process",
    )
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    names = args.names or [*VARIANTS[args.variant], *(TRAINED if args.variant == "a" else ())]
    failed = False
    if args.stage:
        devices = 16 if args.stage == "convert" else 1  # 16 is the converter's default.
        os.environ.update(
            JAX_PLATFORMS="cpu", XLA_FLAGS=f"--xla_force_host_platform_device_count={devices}"
        )
        for name in names:
            try:
                globals()[f"stage_{args.stage}"](args, name, args.out / name)
            except Exception as error:  # Carry on with the other families.
                traceback.print_exc()
                print("FAILED", args.stage, name, repr(error)[:500], flush=True)
                failed = True
    else:
        jobs = [
            ("convert", [n for n in names if n not in TRAINED]),
            *(("train", [n]) for n in names if n in TRAINED),
            ("forward", names),
        ]
        for stage, some in jobs:
            if some:
                failed |= bool(
                    subprocess.call(
                        [
                            sys.executable,
                            __file__,
                            f"--seed={args.seed}",
                            f"--variant={args.variant}",
                            f"--out={args.out}",
                            f"--stage={stage}",
                            *some,
                        ]
                    )
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
