"""Each key of `mm_processor_kwargs` and `media_io_kwargs` is honoured or refused.

vLLM passes a request's to `from_pretrained`, to the processor and to the video's loader. Those pass
over a key that they do not know, and put no bound on the rest.
"""

from collections.abc import Mapping
from typing import Any

from maxtext_vllm.adapters.vllm.options import refuse

_FLAGS = "do_image_splitting", "do_pan_and_scan"
# Not Llama 4's max_patches: vLLM would still count tiles by the engine's.
_SIZES = "max_pixels", "max_soft_tokens", "min_pixels"
# vLLM's loader takes any larger value for these.
_SAMPLING = {"fps": 30, "max_frames": 768, "min_frames": 768}


def check_processor_kwargs(given: Mapping[str, Any], processor: Any, engines: Any) -> None:
    """Refuses all but a smaller image. `processor` is transformers', and `engines` its options."""
    images = processor.image_processor
    engines = {**(engines or {}), **(engines or {}).get("images_kwargs", {})}
    known = [name for name in (*_FLAGS, *_SIZES) if name in images.valid_kwargs.__annotations__]
    for name, value in given.items():
        if name not in known:
            allowed = " and ".join(known) or "nothing"
            reason = f"may have {allowed} in a request to this model, not {name[:100]!r}"
            refuse("mm_processor_kwargs", f"{reason}. Give others to --mm-processor-kwargs")
        if name.endswith("_pixels"):
            size = engines.get("size") or images.size
            most = engines.get("max_pixels") or size["longest_edge"]
        else:
            most = engines.get(name, getattr(images, name, None)) or False
        kind, least = (bool, False) if name in _FLAGS else (int, 1)
        if type(value) is not kind or not least <= value <= most:
            reason = f"may have {name} from {least} to the engine's own {most}"
            refuse("mm_processor_kwargs", f"{reason}. For more, use --mm-processor-kwargs")


def check_io_kwargs(given: Mapping[str, Any], engines: Mapping[str, Any]) -> None:
    """Refuses all but the sampling of a video's frames, within the engine's own `max_frames`."""
    most = dict(_SAMPLING)
    most["max_frames"] = engines.get("video", {}).get("max_frames", most["max_frames"])
    for kind, options in given.items():
        for name, value in options.items():
            if kind != "video" or name not in most:
                reason = f"may have only a video's {', '.join(most)}"
                refuse("media_io_kwargs", f"{reason}, not {kind[:50]}'s {name[:50]!r}")
            kinds = (int, float) if name == "fps" else (int,)
            if type(value) not in kinds or not 0 < value <= most[name]:
                refuse("media_io_kwargs", f"must have {name} over 0, and at most {most[name]}")


def check_engines_kwargs(processors: Mapping[str, Any], io: Mapping[str, Any]) -> None:
    check_io_kwargs(io, {})
    given = processors.keys() | processors.get("videos_kwargs", {}).keys()
    if sampling := given & {*_SAMPLING, "num_frames", "do_sample_frames"}:
        reason = f"has {min(sampling)}, but a file's frames are sampled before the processor runs"
        refuse("mm_processor_kwargs", f"{reason}. Give fps or max_frames to --media-io-kwargs")
