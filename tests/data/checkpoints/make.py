"""Write tiny ground-truth checkpoints and logits with the real MaxText 0.2.7, on CPU.

  python make.py --seed 0 --variant a --out DIR [NAME ...]

Each fixture is a random transformers model (hf/), converted by MaxText's own to_maxtext
(scanned/0/items, unscanned/0/items), loaded back from disk by MaxText's from_pretrained and run
(expected.npz). maxtext.json holds the model name and overrides, check.json the measurements.
llama3.1-train, -sft and -rl start from llama3.1 and hold what the trainers write (checkpoints/).
llama4 and llama3.1-fused are mapped here, as to_maxtext has no table for them; MaxText's writer
saves them.
llama3.1-lora adds the adapter that MaxText's SFT trainer saves; its hf/ holds base and adapter
merged.
The name `newer` stands for the eleven folders in NEWER.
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
BOTH, SCANNED, UNSCANNED = ("scanned", "unscanned"), ("scanned",), ("unscanned",)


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
# `delta` is the gated delta net's (key heads, value heads, key size, value size, convolution
# width). `wide` is (kv heads, head size) of Gemma 4's global layers.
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
        "qwen3.5": spec(
            "qwen3.5-9b", BOTH, 32, 4, 2, 24, 28, 8, delta=(2, 4, 16, 12, 4), rotary=0.25
        ),
        "qwen3.5-moe": spec(
            "qwen3.5-35b-a3b",
            SCANNED,
            32,
            4,
            2,
            16,
            10,
            8,
            delta=(2, 4, 16, 12, 4),
            rotary=0.5,
            experts=6,
            top=2,
        ),
        "qwen3-next": spec(
            "qwen3-next-80b-a3b",
            SCANNED,
            32,
            4,
            2,
            16,
            10,
            10,
            delta=(2, 4, 16, 12, 4),
            rotary=0.5,
            experts=5,
            top=2,
        ),
        "gemma4": spec("gemma4-31b", BOTH, 32, 4, 2, 12, 24, 12, window=16, wide=(1, 24), cap=30.0),
        "gemma4-moe": spec(
            "gemma4-26b",
            SCANNED,
            24,
            4,
            4,
            8,
            20,
            12,
            window=16,
            wide=(2, 16),
            cap=30.0,
            experts=6,
            top=2,
            moe_mlp=8,
        ),
        "gemma4-small": spec(
            "gemma4-e2b",
            UNSCANNED,
            24,
            4,
            1,
            8,
            20,
            15,
            window=16,
            wide=(1, 16),
            cap=30.0,
            period=5,
            shared=5,
            per_layer=6,
            double=True,
        ),
        "olmo3": spec("olmo3-7b", BOTH, 32, 4, 4, 12, 24, 8, window=16),
        "llama4": spec(
            "llama4-17b-16e", SCANNED, 32, 4, 2, 12, 16, 8, chunk=20, experts=4, top=1, moe_step=1
        ),
        "deepseek2": spec(
            "deepseek2-16b",
            SCANNED,
            36,
            4,
            4,
            16,
            56,
            4,
            experts=8,
            top=3,
            dense=1,
            moe_mlp=12,
            q_rank=0,
            routed_scale=1.0,
        ),
        "llama3.1-fused": spec("llama3.1-8b", BOTH, 32, 4, 2, 16, 56, 3),
        "llama3.1-lora": spec("llama3.1-8b", SCANNED, 32, 4, 2, 16, 56, 3, rank=4, alpha=10.0),
    },
}
TRAINED = ("llama3.1-train", "llama3.1-sft", "llama3.1-rl")
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
NEWER = (
    *HYBRIDS,
    "gemma4",
    "gemma4-moe",
    "gemma4-small",
    "olmo3",
    "llama4",
    "deepseek2",
    "llama3.1-fused",
    "llama3.1-lora",
)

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
    llama3 = rope(
        5e5,
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    )
    if name.startswith("llama3.1"):
        cls = "LlamaConfig"
        hf.update(rms_norm_eps=1e-5, rope_parameters=llama3)
        if name.endswith("fused"):
            mt.update(fused_qkv=True, fused_mlp=True)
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
    elif name in HYBRIDS:
        cls = dict(
            zip(
                HYBRIDS,
                ("Qwen3_5TextConfig", "Qwen3_5MoeTextConfig", "Qwen3NextConfig"),
                strict=False,
            )
        )[name]
        for key, value in zip(
            (
                "num_key_heads",
                "num_value_heads",
                "key_head_dim",
                "value_head_dim",
                "conv_kernel_dim",
            ),
            s.delta,
            strict=False,
        ):
            hf[f"linear_{key}"] = mt[f"gdn_{key}"] = value
        hf.update(
            partial_rotary_factor=s.rotary,
            rope_parameters=rope(1e7, partial_rotary_factor=s.rotary),
        )
        mt.update(partial_rotary_factor=s.rotary)
        if name != "qwen3-next":  # The three sections must add up to the number of frequencies.
            sections = [int(s.head_dim * s.rotary) // 2 - 2, 1, 1]
            hf["rope_parameters"].update(mrope_section=sections, mrope_interleaved=True)
            mt.update(mrope_section=sections)
        if name != "qwen3.5":
            hf.update(
                num_experts=s.experts,
                moe_intermediate_size=s.mlp,
                shared_expert_intermediate_size=s.mlp,
            )
        if name == "qwen3.5-moe":
            del hf["intermediate_size"]
    elif name.startswith("gemma4"):
        cls, small = "Gemma4TextConfig", name == "gemma4-small"
        hf.update(
            tie_word_embeddings=True,
            final_logit_softcapping=s.cap,
            global_head_dim=s.wide[1],
            attention_k_eq_v=not small,
            hidden_size_per_layer_input=0,
            vocab_size_per_layer_input=VOCAB,
        )
        mt.update(final_logits_soft_cap=s.cap, global_head_dim=s.wide[1])
        if small:
            more = dict(
                hidden_size_per_layer_input=s.per_layer,
                vocab_size_per_layer_input=VOCAB,
                num_kv_shared_layers=s.shared,
                use_double_wide_mlp=s.double,
            )
            hf.update(
                more,
                layer_types=[
                    "sliding_attention" if (i + 1) % s.period else "full_attention"
                    for i in range(s.layers)
                ],
            )
            mt.update(more)
        else:
            hf.update(num_global_key_value_heads=s.wide[0])
            mt.update(global_num_kv_heads=s.wide[0])
        if name == "gemma4-moe":
            hf.update(
                enable_moe_block=True,
                num_experts=s.experts,
                top_k_experts=hf.pop("num_experts_per_tok"),
                moe_intermediate_size=s.moe_mlp,
            )
    elif (
        name == "olmo3"
    ):  # YaRN on the full layers only, as transformers reads OLMo 3. MaxText puts it on all.
        cls = "Olmo3Config"
        hf.update(
            max_position_embeddings=65536,
            rope_parameters=dict(
                sliding_attention=rope(5e5),
                full_attention=rope(
                    5e5,
                    "yarn",
                    factor=8.0,
                    beta_fast=32.0,
                    beta_slow=1.0,
                    original_max_position_embeddings=8192,
                    attention_factor=float(1 + 0.1 * np.log(8)),
                ),
            ),
        )
    elif name == "llama4":
        cls, scout = "Llama4TextConfig", s.model_name == "llama4-17b-16e"
        hf.update(
            rms_norm_eps=1e-5,
            intermediate_size=mt["base_moe_mlp_dim"],
            intermediate_size_mlp=s.mlp,
            num_local_experts=s.experts,
            interleave_moe_layer_step=s.moe_step,
            attention_chunk_size=s.chunk,
            use_qk_norm=scout,
            rope_parameters=llama3 if scout else rope(5e5),
        )
        mt.update(chunk_attn_window_size=s.chunk)
    elif name == "deepseek2":
        cls = "DeepseekV2Config"
        mla = dict(
            kv_lora_rank=20,
            qk_nope_head_dim=12,
            qk_rope_head_dim=8,
            v_head_dim=10,
            routed_scaling_factor=s.routed_scale,
        )
        del hf["head_dim"], mt["head_dim"]
        hf.update(
            mla,
            q_lora_rank=s.q_rank or None,
            n_routed_experts=s.experts,
            moe_intermediate_size=s.moe_mlp,
            first_k_dense_replace=s.dense,
            n_shared_experts=2,
            n_group=1,
            topk_group=1,
            topk_method="greedy",
            max_position_embeddings=163840,
            rope_parameters=rope(
                1e4,
                "yarn",
                factor=40.0,
                beta_fast=32.0,
                beta_slow=1.0,
                mscale=0.707,
                mscale_all_dim=0.707,
                original_max_position_embeddings=4096,
            ),
        )
        mt.update(mla, q_lora_rank=s.q_rank, first_num_dense_layers=s.dense)
    return cls, hf, mt


def random_tensor(rng, name, key, shape):
    x = rng.standard_normal(shape)
    if name.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")):
        return (
            rng.uniform(0.5, 1.5, shape) * shape[0] ** -0.25
        )  # Gemma 4 has no query scale besides these.
    if (
        "norm" in key
    ):  # Gemma 2 and 3 store scale - 1. So do the hybrids, but for the delta net's own norm.
        return rng.uniform(0.5, 1.5, shape) - (
            name in ("gemma2", "gemma3", *HYBRIDS) and "linear_attn" not in key
        )
    if key.endswith("layer_scalar"):  # Never close to 1.
        return rng.uniform(1.15, 1.4, shape) ** rng.choice([-1, 1])
    if key.endswith(("router.scale", "per_expert_scale")):
        return rng.uniform(0.5, 1.5, shape)
    if key.endswith("router.proj.weight"):  # Gemma 4 divides the router's input by sqrt(emb).
        return x
    if key.endswith("A_log"):  # Heads that remember from a few tokens to the whole sequence.
        return rng.permutation(np.linspace(-3.5, -1, shape[0])) + 0.2 * x
    if (
        name == "llama4" and ".experts." in key
    ):  # [expert, in, out]; the router scales their input down.
        return 1.5 * x / np.sqrt(shape[1])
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
    """Orbax puts the absolute path into each commit_success.txt. This is the only edit to its
    output.
    """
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


def llama_layer(name, s, tensors, index):
    """One layer of Llama 4, or of a fused Llama 3.1, under MaxText's names."""
    w = {
        k.split(".", 3)[3].removesuffix(".weight"): v
        for k, v in tensors.items()
        if k.startswith(f"model.layers.{index}.")
    }
    q, k, v = (w[f"self_attn.{x}_proj"].T.reshape(s.emb, -1, s.head_dim) for x in "qkv")
    layer = {
        "pre_self_attention_layer_norm/scale": w["input_layernorm"],
        "post_self_attention_layer_norm/scale": w["post_attention_layernorm"],
        "self_attention/out/kernel": w["self_attn.o_proj"].T.reshape(s.heads, s.head_dim, s.emb),
    }

    def mlp(target, source):
        return {
            f"{target}/{a}/kernel": w[f"{source}.{b}_proj"].T
            for a, b in (("wi_0", "gate"), ("wi_1", "up"), ("wo", "down"))
        }

    if name == "llama3.1-fused":
        order = np.arange(s.head_dim).reshape(2, -1).T.ravel()
        return {
            **layer,
            "mlp/wo/kernel": w["mlp.down_proj"].T,
            "mlp/wi/kernel": np.stack([w["mlp.gate_proj"].T, w["mlp.up_proj"].T], 1),
            "self_attention/qkv_proj/kernel": np.concatenate(
                [q[..., order] * s.head_dim**-0.5, k[..., order], v], 1
            ),
        }
    layer |= {f"self_attention/{a}/kernel": b for a, b in (("query", q), ("key", k), ("value", v))}
    if "feed_forward.router" not in w:
        return layer | mlp("mlp", "feed_forward")
    gate, up = np.split(w["feed_forward.experts.gate_up_proj"], 2, -1)
    routed = {
        "gate/kernel": w["feed_forward.router"].T,
        "wi_0": gate,
        "wi_1": up,
        "wo": w["feed_forward.experts.down_proj"],
    }
    return {
        **layer,
        **{f"Llama4MoEBlock_0/MoeBlock_0/{a}": b for a, b in routed.items()},
        **mlp("Llama4MoEBlock_0/shared_experts", "feed_forward.shared_expert"),
    }


def convert_by_hand(name, s, tensors, argv, devices):
    """Fills the tree that MaxText's model asks for, and saves it with the converter's writer."""
    import jax
    from maxtext.checkpoint_conversion import to_maxtext
    from maxtext.configs import pyconfig

    config = pyconfig.initialize(argv)
    flat = {
        "token_embedder/embedding": tensors["model.embed_tokens.weight"],
        "decoder/decoder_norm/scale": tensors["model.norm.weight"],
        "decoder/logits_dense/kernel": tensors["lm_head.weight"].T,
    }
    layers, period = (
        [llama_layer(name, s, tensors, i) for i in range(s.layers)],
        4 if name == "llama4" else 1,
    )
    for i, layer in enumerate(layers[:period] if config.scan_layers else layers):
        for key, value in layer.items():
            if config.scan_layers:
                prefix = f"decoder/layers/layers_{i}" if period > 1 else "decoder/layers"
                flat[f"{prefix}/{key}"] = np.stack([other[key] for other in layers[i::period]], 1)
            else:
                flat[f"decoder/layers_{i}/{key}"] = value
    flat = {
        "params-" + k.replace("/", "-"): np.ascontiguousarray(v, np.float32)
        for k, v in flat.items()
    }
    wanted, tree = to_maxtext.get_maxtext_model_info(config)
    wrong = {(k, v.shape) for k, v in flat.items()} ^ {
        (k, shape) for k, (_, shape) in wanted.items()
    }
    assert not wrong, sorted(wrong)
    to_maxtext.save_weights_to_checkpoint(
        config.base_output_directory,
        jax.tree.unflatten(tree, [flat[k] for k in wanted]),
        devices,
        config.checkpoint_storage_use_ocdbt,
        config.checkpoint_storage_use_zarr3,
        config=config,
    )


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
        weights = {k: v.numpy() for k, v in model.state_dict().items()}
        if name.startswith(
            "qwen3.5"
        ):  # Likewise, and it wants the experts stacked, as they are in memory.
            source = Path(tmp)
            save_file(
                {k.replace("model.", "model.language_model.", 1): v for k, v in weights.items()},
                source / "model.safetensors",
            )
        if (
            s.model_name == "deepseek2-236b"
        ):  # The converter lists only the small v2; the table serves both.
            for table in (to_maxtext.HF_IDS, to_maxtext.PARAM_MAPPING, to_maxtext.HOOK_FNS):
                table[s.model_name] = table["deepseek2-16b"]
        # The one patch to MaxText: it ignores config.json and looks up a built-in full-size config.
        to_maxtext.HF_MODEL_CONFIGS[s.model_name] = config
        for layout in s.layouts:
            # Both forms the converter writes: its default of 16 shards, and whole numpy arrays
            # (which it can save only without lazy loading). Families with many small tensors would
            # pass 1 MB in 16 shards.
            sharded = layout == "scanned" and name not in (
                "gemma3",
                "gemma4-moe",
                "qwen3.5-moe",
                "qwen3-next",
                "olmo3",
                "llama4",
                "deepseek2",
            )
            argv = maxtext_argv(
                meta, base_output_directory=folder / layout, scan_layers=layout == "scanned"
            )
            if name in ("llama4", "llama3.1-fused"):
                convert_by_hand(name, s, weights, argv, 16 if sharded else 1)
            else:
                to_maxtext.main(
                    argv,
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
    from maxtext.utils import lora_utils, model_creation_utils

    adapter = checkpoint.get("lora_restore_path")
    if adapter:
        more["lora.lora_restore_path"] = folder / adapter
    config = pyconfig.initialize(
        maxtext_argv(
            meta,
            load_parameters_path=folder / checkpoint["load_parameters_path"],
            scan_layers=checkpoint["scan_layers"],
            **more,
        )
    )
    model, mesh = model_creation_utils.from_pretrained(config)
    if adapter:
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            model = lora_utils.apply_lora_to_model(model, mesh, config)
            nnx.pop(model, nnx.Intermediate)
            lora_utils.restore_lora_from_path(model, config)
    state = {
        "/".join(map(str, path)): f"{type(v).__name__} {list(v.shape)}"
        for path, v in nnx.to_flat_state(nnx.state(model))
    }
    positions = np.tile(np.arange(LENGTH, dtype=np.int32), (BATCH, 1))
    # Given segment ids, the delta net is right when run eagerly and, at some sizes, wrong when
    # compiled for the CPU by JAX 0.11.2. Without them it is right both ways.
    segments = None if folder.name in HYBRIDS else np.ones_like(tokens)
    with (
        jax.set_mesh(mesh),
        linen.logical_axis_rules(config.logical_axis_rules),
        jax.default_matmul_precision("highest"),
    ):
        logits = nnx.jit(lambda m, *a: m(*a, enable_dropout=False))(
            model, tokens, positions, segments
        )
    assert logits.dtype == np.float32 and np.isfinite(logits).all()
    return np.asarray(logits), state


def load_transformers(name, folder, dtype, like_maxtext=False):
    """With like_maxtext, the model also gets MaxText's known departures from transformers."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder / "hf")
    if like_maxtext and name == "olmo3":
        config.rope_parameters["sliding_attention"] = dict(config.rope_parameters["full_attention"])
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "hf",
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info
    if like_maxtext and config.tie_word_embeddings:
        # MaxText rounds a tied table to bfloat16 for the output head, whatever the dtype; and the
        # converter scales Gemma 3's table by a bfloat16 sqrt(emb).
        root, scale = config.hidden_size**0.5, 1.0
        if name.startswith("gemma"):
            scale = (
                torch.tensor(root).to(torch.bfloat16 if name == "gemma3" else torch.float32).item()
            )
            model.model.embed_tokens.embed_scale.fill_(scale)
        head = (model.lm_head.weight.float() * scale).bfloat16().to(dtype)
        model.lm_head.weight = torch.nn.Parameter(head / root if name.startswith("gemma") else head)
    return model


def float64_logits(model, tokens):
    """Returns the logits, and the routers' closest call. transformers' own casts to float32 become
    float64.
    """
    import torch

    margins = []

    class Float64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            args = [torch.float64 if a is torch.float32 else a for a in args]
            kwargs = {
                k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()
            }
            if func is torch.topk:
                k, ranked = kwargs.get("k") or args[1], args[0].sort(descending=True).values
                margins.append(
                    float((ranked[..., k - 1] - ranked[..., k]).min())
                    if k < ranked.shape[-1]
                    else np.inf
                )
            return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)

    with Float64():
        logits = model(torch.from_numpy(tokens).long(), use_cache=False).logits
    assert logits.dtype == torch.float64
    return logits.numpy(), min(margins, default=None)


def compare_with_transformers(name, folder, tokens, logits):
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    model, twin = (load_transformers(name, folder, torch.float32, like) for like in (False, True))

    def distance(model, other):
        return float(
            np.abs(
                model(torch.from_numpy(tokens).long(), use_cache=False).logits.numpy() - other
            ).max()
        )

    check = dict(max_abs_diff_vs_transformers=distance(model, logits))
    if model.config.tie_word_embeddings:
        check["max_abs_diff_vs_transformers_with_maxtext_bf16_rounding"] = distance(twin, logits)
    if name == "olmo3":
        check["max_abs_diff_vs_transformers_with_yarn_on_all_layers"] = distance(twin, logits)

    # Noise is the largest of ten float32 runs' distances from float64: MaxText's, and nine of
    # transformers. One run is a poor guide, so eight have their weights moved by a millionth, which
    # makes every rounding fall anew.
    exact, margin = float64_logits(
        load_transformers(name, folder, torch.float64, like_maxtext=True), tokens
    )
    ours, theirs = float(np.abs(logits - exact).max()), [distance(twin, exact)]
    torch.manual_seed(0)
    for _ in range(8):
        moved = copy.deepcopy(twin)
        for tensor in moved.parameters():
            tensor.mul_(1 + 1e-6 * torch.randn_like(tensor))
        theirs.append(distance(moved, float64_logits(copy.deepcopy(moved).double(), tokens)[0]))
    assert ours < 4 * max(theirs), f"a difference, not noise: {ours} against {theirs}"
    check.update(
        float32_noise=max(ours, *theirs),
        maxtext_float32_vs_float64=ours,
        transformers_float32_vs_float64=dict(least=min(theirs), most=max(theirs)),
    )
    if margin is not None:
        check["smallest_router_margin"] = margin

    # Does every tensor matter? Flatten each to its mean (biases to zero) and see how far the logits
    # move.
    base, moves = model(torch.from_numpy(tokens).long(), use_cache=False).logits.numpy(), {}
    for key, tensor in model.state_dict().items():
        if key.endswith(
            f".{model.config.num_hidden_layers - 1}.layer_scalar"
        ):  # The final norm undoes it.
            continue
        kept = tensor.clone()
        tensor.fill_(
            0 if key.endswith("bias") else 1 if key.endswith("layer_scalar") else kept.mean()
        )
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
    layout, checkpoint = next(iter(meta["checkpoints"].items()))
    logits = runs[layout][0]
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)
    check = dict(logits_std=float(logits.std()))
    if len(runs) == 2:
        check["max_abs_diff_scanned_vs_unscanned"] = float(
            np.abs(runs["unscanned"][0] - logits).max()
        )
    if "lora_restore_path" in checkpoint:
        bare, _ = maxtext_logits(meta, folder, dict(checkpoint, lora_restore_path=None), tokens)
        check["max_abs_diff_without_adapter"] = float(np.abs(bare - logits).max())
    if (folder / "hf").exists():
        check.update(compare_with_transformers(name, folder, tokens, logits))
        write_json(folder / "maxtext.json", dict(meta, float32_noise=check["float32_noise"]))
    print("RESULT", name, json.dumps(check), flush=True)
    write_json(folder / "check.json", dict(check, nnx_state={k: v[1] for k, v in runs.items()}))


def export_to_transformers(meta, folder, start):
    """Writes hf/ for a trained checkpoint with MaxText's to_huggingface, which insists on a
    tokenizer.
    """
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
    """Three real optimiser steps on synthetic data from the llama3.1 fixture; for -rl, a save and
    no steps.
    """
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
        else:
            # No rollouts: the model wrapped as train_rl wraps it, saved by Tunix's manager where
            # train_rl saves.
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


def stage_lora(args, name, folder):
    """Three real SFT steps on an adapter that starts random (B would start at zero), then hf/ gets
    it merged in.
    """
    import jax
    import orbax.checkpoint as ocp
    from flax import nnx
    from maxtext.configs import pyconfig
    from maxtext.trainers.post_train.sft import train_sft
    from safetensors.numpy import load_file, save_file

    s, meta = VARIANTS[args.variant][name], json.loads((folder / "maxtext.json").read_text())
    assert "lora.lora_rank" not in meta["overrides"], (
        "hf/ is merged already: run the convert stage again first"
    )
    meta["overrides"].update(
        {"lora.enable_lora": True, "lora.lora_rank": s.rank, "lora.lora_alpha": s.alpha}
    )
    rng = np.random.default_rng([args.seed, 2])
    with tempfile.TemporaryDirectory() as tmp:
        argv = maxtext_argv(
            meta,
            base_output_directory=tmp,
            load_parameters_path=folder / "scanned/0/items",
            scan_layers=True,
            run_name="run",
            steps=3,
            dataset_type="synthetic",
            learning_rate=0.001,
            async_checkpointing=False,
            enable_tensorboard=False,
            enable_goodput_recording=False,
            monitor_goodput=False,
        )
        argv[1] = str(Path(argv[1]).parent / "post_train/sft.yml")
        config = pyconfig.initialize(argv)
        trainer, mesh = train_sft.setup_trainer_state(config)
        for path, v in nnx.to_flat_state(nnx.state(trainer.model, nnx.LoRAParam)):
            # Each update comes to half its kernel's size. The query kernel is smaller, as it holds
            # the query scale.
            size = 0.5 * s.rank**0.5 / s.alpha * (s.head_dim**-0.5 if "query" in path else 1)
            size = v.shape[0] ** -0.5 if path[-1].endswith("lora_a") else size
            v.set_value(
                jax.device_put(
                    (size * rng.standard_normal(v.shape)).astype(np.float32), v.get_value().sharding
                )
            )
        train_sft.train_model(config, trainer, mesh)
        trainer.close()
        run = Path(tmp, "run")
        last = max(
            (p for p in (run / "checkpoints").iterdir() if p.name.isdigit()),
            key=lambda p: int(p.name),
        )
        drop_local_paths(last, run)
        shutil.copytree(last, folder / last.relative_to(run))
    adapter = f"{last.relative_to(run)}/model_params"
    meta["checkpoints"]["scanned"]["lora_restore_path"] = adapter
    write_json(folder / "maxtext.json", meta)

    # Merged from the file on disk and without MaxText, so the comparison with transformers tests
    # the format.
    layers = ocp.PyTreeCheckpointer().restore(folder / adapter)["decoder"]["layers"]
    tensors, order = (
        load_file(folder / "hf/model.safetensors"),
        np.arange(s.head_dim).reshape(-1, 2).T.ravel(),
    )
    for block, module, target in (
        *(
            ("self_attention", m, f"self_attn.{m[0]}_proj")
            for m in ("query", "key", "value", "out")
        ),
        ("mlp", "wi_0", "mlp.gate_proj"),
        ("mlp", "wi_1", "mlp.up_proj"),
        ("mlp", "wo", "mlp.down_proj"),
    ):
        a, b = (
            np.asarray(layers[block][module][f"kernel_lora_{x}"]["value"], np.float64) for x in "ab"
        )
        for i in range(s.layers):
            delta = a[:, i] @ b[:, i] * s.alpha / s.rank
            if module in ("query", "key"):
                delta = delta.reshape(s.emb, -1, s.head_dim)[..., order].reshape(s.emb, -1)
                delta *= s.head_dim**0.5 if module == "query" else 1
            key = f"model.layers.{i}.{target}.weight"
            tensors[key] = np.ascontiguousarray(tensors[key] + delta.T, np.float32)
    save_file(tensors, folder / "hf/model.safetensors", metadata=dict(format="pt"))
    (folder / "hf/model.safetensors").chmod(0o644)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--variant", choices=VARIANTS, required=True)
    parser.add_argument("--out", type=lambda p: Path(p).resolve(), required=True)
    parser.add_argument(
        "--stage",
        choices=["convert", "train", "lora", "forward"],
        help="run this stage only, in this process",
    )
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    names = args.names or [*VARIANTS[args.variant], *(TRAINED if args.variant == "a" else ())]
    names = [n for name in names for n in (NEWER if name == "newer" else [name])]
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
            ("lora", [n for n in names if n.endswith("lora")]),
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
