"""`maxtext-vllm convert`."""

import argparse
import json
import shlex
from pathlib import Path

from maxtext_vllm.adapters.cli.shared import settings_of
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.weights.export import convert, staging
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import base_of_adapter, checkpoint_path
from maxtext_vllm.weights.maxtext.orbax_files import open_checkpoint


def run(args: argparse.Namespace) -> None:
    if "://" in args.out:
        raise ConfigError(
            "OUT must be a local folder, which can be written atomically. Copy it afterwards."
        )
    settings = settings_of(args)
    out = Path(args.out).expanduser()
    settings_files = [Path(text).expanduser() for text in args.settings[1:] if "=" not in text]
    staging.check_destination(out, force=args.force, inputs=settings_files)
    files = ModelFiles(args.model, token=settings.token)
    path = checkpoint_path(files, settings)
    if args.to == "peft" and path and (base := base_of_adapter(open_checkpoint(path), settings)):
        settings = base.model_copy(update={"lora_restore_path": path, "dtype": settings.dtype})
        files = ModelFiles(settings.source, token=settings.token)
    has_adapter = settings.lora_restore_path or settings.hf_lora_adapter_path
    usual = "huggingface" if path or has_adapter else "maxtext"
    if (target := args.to or usual) != "maxtext":
        if args.unscanned:
            raise ConfigError("--unscanned is a layout of MaxText's. Drop it, or add --to maxtext.")
        if args.allow_other_logits:
            raise ConfigError("--allow-other-logits is only for --to maxtext. Drop it.")
        write = convert.to_peft if target == "peft" else convert.to_huggingface
        write(files, settings, out, force=args.force)
        print(f"Wrote {out}")
        return
    keys = convert.to_maxtext(
        files,
        settings,
        out,
        scanned=not args.unscanned,
        force=args.force,
        allow_other_logits=args.allow_other_logits,
    )
    if not keys:
        print(f"Wrote {out} in MaxText's layout. maxtext-vllm loads it, and MaxText cannot.")
        return
    print(f"Wrote {out}. MaxText loads it with:")
    print(
        shlex.join(f"{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in keys.items())
    )
