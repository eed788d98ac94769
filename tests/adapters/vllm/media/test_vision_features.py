"""Images beside the engine's other features, against transformers."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from maxtext_vllm import initialize
from maxtext_vllm.config import make_config
from maxtext_vllm.errors import ConfigError
from maxtext_vllm.runtime.media.tower_runner import TowerRunner
from maxtext_vllm.weights.export import convert
from maxtext_vllm.weights.hub import ModelFiles
from maxtext_vllm.weights.load import open_weights
from maxtext_vllm.weights.tower import open_tower
from tests.helpers import draft_heads, models, vision_models
from tests.helpers.engines import core_of, runner_of
from tests.helpers.vision_models import (
    TOLERANCE,
    ask,
    gap,
    marker,
    picture,
    prompts_for,
    vision_engine,
    worst_gap,
)

pytestmark = pytest.mark.slow
QWEN = "qwen3-vl"


@pytest.fixture
def encoded_frames(monkeypatch):
    frames = []
    inputs = TowerRunner.inputs

    def counting(self, cache, size, members=()):
        frames.extend(members)
        return inputs(self, cache, size, members)

    monkeypatch.setattr(TowerRunner, "inputs", counting)
    return frames


@pytest.mark.parametrize("name", [QWEN, "gemma3"])
def test_preemption_after_a_prefix_hit_that_covers_the_image(name, tiny):
    """Both its pages and its encoding are lost meanwhile, as under load."""
    base = f"a few words first, {marker(name)} and then enough to fill the page"
    prompts = [(marker(name), [picture(1, 64, 64)]), (base + "!", [picture(0)])]
    limits = {"num_gpu_blocks_override": 17, "disable_hybrid_kv_cache_manager": True}
    with vision_engine(tiny(name), name, **limits) as llm:
        scheduler = core_of(llm).scheduler
        preempt, preempted = scheduler._preempt_request, []

        def evicting(request, *args, **kwargs):
            preempted.append(request.num_prompt_tokens)
            pages = scheduler.kv_cache_manager.get_block_ids(request.request_id)
            preempt(request, *args, **kwargs)
            scheduler.kv_cache_manager.evict_blocks({page for group in pages for page in group})
            runner_of(llm).encoder_cache.clear()

        scheduler._preempt_request = evicting
        ask(llm, [(base, [picture(0)])])
        results = ask(llm, prompts, max_tokens=110)
    assert results[-1].num_cached_tokens and len(results[-1].prompt_token_ids) in preempted
    for (text, images), result in zip(prompts, results, strict=True):
        assert gap(tiny(name), text, result, images=images) < TOLERANCE


def test_a_prefix_hit_that_ends_within_an_image_leaves_its_rest_in_one_step(tiny):
    name = "gemma4"
    first, second = (f"{marker(name)}{end}" for end in ("?", "!"))
    with vision_engine(tiny(name), name, disable_hybrid_kv_cache_manager=True) as llm:
        (result,) = ask(llm, [(first, [picture(0)])])
        pool = core_of(llm).scheduler.kv_cache_manager.block_pool
        cached = sorted(block.block_id for block in pool.blocks if block.block_hash)
        pool.evict_blocks(set(cached[1:]))
        # The text takes most of a step, and would leave the image only the rest.
        prompts = [("x" * 60, None), (second, [picture(0)])]
        _, result = ask(llm, prompts)
    assert result.num_cached_tokens == 16
    assert gap(tiny(name), second, result, images=[picture(0)]) < TOLERANCE


def test_samples_share_an_image_and_no_other_prompt_does(tiny, encoded_frames):
    """The images lie in the prompts' last, part-filled page, which vLLM does not hash."""
    text = "fills a page, ok" + marker(QWEN) + "?"
    prompts = [(text, [picture(seed, 16, 16)]) for seed in (0, 1)]
    with vision_engine(tiny(QWEN), QWEN) as llm:
        results = ask(llm, prompts, n=3, temperature=1, seed=0)
    assert len(encoded_frames) == 2
    for (_, images), result in zip(prompts, results, strict=True):
        assert gap(tiny(QWEN), text, result, images=images) < TOLERANCE


def adapter_of(folder, out, targets, **fields):
    import peft
    import torch

    torch.manual_seed(0)
    base, processor = vision_models.reference.__wrapped__(folder)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **fields)
    model = peft.get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
        elif "magnitude" in name or "modules_to_save" in name:
            parameter.data *= 1 + 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(out / "adapter")
    model.merge_and_unload().save_pretrained(out / "merged")
    processor.save_pretrained(out / "merged")
    return str(out / "adapter"), out / "merged"


def test_lora_for_each_request_and_one_that_changes_the_tower(tiny, tmp_path):
    text_only, merged = adapter_of(tiny(QWEN), tmp_path / "text", ["q_proj", "down_proj"])
    both, both_merged = adapter_of(tiny(QWEN), tmp_path / "both", ["q_proj", "qkv", "linear_fc2"])
    prompt, _, words = prompts_for(QWEN)
    with vision_engine(tiny(QWEN), QWEN, enable_lora=True, max_lora_rank=8) as llm:
        (result,) = ask(llm, [prompt], lora=LoRARequest("text", 1, text_only))
        assert gap(merged, prompt[0], result, images=prompt[1]) < TOLERANCE
        refused, served = ask(llm, [prompt, words], lora=LoRARequest("both", 2, both))
        assert "a tower cannot differ" in refused.outputs[0].stop_reason
        assert gap(both_merged, words[0], served) < TOLERANCE
        assert worst_gap(llm, tiny(QWEN), [prompt]) < TOLERANCE
    keys = {"maxtext_config": {"hf_lora_adapter_path": both}}
    with vision_engine(tiny(QWEN), QWEN, additional_config=keys) as llm:
        assert worst_gap(llm, both_merged, [prompt]) < TOLERANCE


def test_dora_and_saved_modules_are_merged_into_the_tower(tiny, tmp_path):
    fields = {"use_dora": True, "modules_to_save": ["merger"]}
    adapter, merged = adapter_of(tiny(QWEN), tmp_path, ["q_proj", "qkv", "attn.proj"], **fields)

    def tower(folder, **keys):
        files, settings = ModelFiles(folder), make_config(keys)
        decoder = open_weights(files.config(), files, settings)
        return dict(open_tower(files.config(), files, settings, decoder).tensors())

    ours, base = tower(tiny(QWEN), hf_lora_adapter_path=adapter), tower(tiny(QWEN))
    expected = tower(merged)
    assert sum(not np.array_equal(expected[path], base[path]) for path in base) > 6
    for path, tensor in expected.items():
        models.assert_close(ours[path], tensor)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts(method, tiny, tmp_path):
    drafts = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    else:
        keys = initialize(use_multimodal=False)
        convert.to_huggingface(ModelFiles(tiny(QWEN)), keys, tmp_path / "draft")
        drafts["model"] = str(tmp_path / "draft")
    prompts = prompts_for(QWEN)
    with vision_engine(tiny(QWEN), QWEN, speculative_config=drafts, disable_log_stats=False) as llm:
        results = ask(llm, prompts, max_tokens=24)
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"]
    for (text, images), result in zip(prompts, results, strict=True):
        assert gap(tiny(QWEN), text, result, images=images) < TOLERANCE


def with_a_head(target, folder, monkeypatch):
    monkeypatch.setattr(models, "reference_model", lambda path: vision_models.reference(path)[0])
    draft_heads.eagle3(target, folder, speculators=True)
    values = json.loads((folder / "config.json").read_text())
    values["transformer_layer_config"]["max_position_embeddings"] = 2048
    (folder / "config.json").write_text(json.dumps(values))
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 1}


def test_a_draft_head_and_adjacent_images_that_overfill_the_cache(tiny, tmp_path, monkeypatch):
    folder, images = tiny("idefics3"), [picture(0, 32, 32), picture(1, 32, 32)]
    drafts = with_a_head(folder, tmp_path / "head", monkeypatch)
    with vision_engine(
        folder, "idefics3", speculative_config=drafts, max_num_batched_tokens=32
    ) as llm:
        prompt = {"prompt": "a<image><image>b", "multi_modal_data": {"image": images}}
        llm.enqueue([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        assert any(llm.llm_engine.step() for _ in range(30))
        llm.reset_prefix_cache()
        assert worst_gap(llm, folder, [(prompt["prompt"], images)]) < TOLERANCE


def test_gemma_4s_text_keeps_its_first_token_and_fits_a_draft_head(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    with vision_engine(
        folder,
        "gemma4",
        speculative_config=with_a_head(folder, tmp_path / "head", monkeypatch),
        max_num_batched_tokens=1024,
        max_model_len=1024,
        mm_processor_kwargs={"max_soft_tokens": 560},
    ) as llm:
        (result,) = llm.generate(["a" * 600], SamplingParams(max_tokens=3, ignore_eos=True))
    assert result.prompt_token_ids == tokenizer.encode("a" * 600).ids
    assert result.prompt_token_ids[0] == 1 and len(result.outputs[0].token_ids) == 3


def test_a_step_must_hold_an_image_beside_a_draft_models_token(tiny):
    drafts = {"method": "draft_model", "model": str(tiny("gemma3")), "num_speculative_tokens": 1}
    with (
        pytest.raises(ConfigError, match="--max-num-batched-tokens to 17"),
        vision_engine(
            tiny("gemma3"), "gemma3", max_num_batched_tokens=16, speculative_config=drafts
        ),
    ):
        pass


def test_quantized_weights_leave_the_tower_exact(tiny, tmp_path):
    import torch

    model, processor = vision_models.reference.__wrapped__(tiny(QWEN))
    for name, weight in model.named_parameters():
        if "language_model.layers" in name and name.endswith("proj.weight"):
            scales = weight.abs().amax(dim=1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with vision_engine(tiny(QWEN), QWEN, quantization="fp8") as llm:
        assert worst_gap(llm, tmp_path, prompts_for(QWEN)) < TOLERANCE


def update(llm, path):
    llm.collective_rpc("start_weight_update")
    llm.collective_rpc("update_weights", args=({"path": str(path)},))
    llm.collective_rpc("finish_weight_update")


def test_an_update_and_a_sleep_leave_no_old_encoding(tiny, tmp_path, encoded_frames):
    prompt = prompts_for(QWEN)[:1]
    keys = initialize(use_multimodal=False)
    convert.to_huggingface(ModelFiles(tiny(QWEN, 1)), keys, tmp_path / "decoder")
    with vision_engine(tiny(QWEN), QWEN, enable_sleep_mode=True) as llm:
        assert worst_gap(llm, tiny(QWEN), prompt) < TOLERANCE
        update(llm, tiny(QWEN, 1))
        assert worst_gap(llm, tiny(QWEN, 1), prompt) < TOLERANCE
        llm.sleep(level=2)
        assert not runner_of(llm).tower.weights.nbytes
        llm.wake_up()
        update(llm, tmp_path / "decoder")  # A trainer's, which leaves the frozen tower out.
        assert worst_gap(llm, tiny(QWEN, 1), prompt) < TOLERANCE
    assert len(encoded_frames) == 3


def test_language_model_only_loads_no_tower(tiny):
    with vision_engine(tiny(QWEN), QWEN, language_model_only=True) as llm:
        assert runner_of(llm).tower is None and runner_of(llm).encoder_cache is None
        with pytest.raises(VLLMValidationError, match="image input"):
            ask(llm, prompts_for(QWEN)[:1])
        assert worst_gap(llm, tiny(QWEN), prompts_for(QWEN)[2:]) < TOLERANCE


def test_a_maxtext_checkpoint_takes_its_processor_from_the_named_model(tiny, tmp_path):
    name = "llama4"
    convert.to_maxtext(
        ModelFiles(tiny(name)), initialize(), tmp_path / "a", allow_other_logits=True
    )
    shutil.copytree(tmp_path / "a" / "0", tmp_path / "run" / "0")
    as_maxtext_has_it = {"hf_overrides": {"architectures": ["MaxTextForCausalLM"]}}
    with vision_engine(
        tmp_path / "run", name, hf_config_path=str(tiny(name)), **as_maxtext_has_it
    ) as llm:
        assert worst_gap(llm, tiny(name), prompts_for(name)) < TOLERANCE


def test_a_step_too_short_for_a_two_way_image_is_refused(tiny):
    with (
        pytest.raises(ConfigError, match="--max-num-batched-tokens"),
        vision_engine(tiny("gemma3"), "gemma3", max_num_batched_tokens=8),
    ):
        pass


def test_a_warm_engine_compiles_nothing(tiny, compilations):
    with vision_engine(tiny(QWEN), QWEN, enforce_eager=False, max_logprobs=5) as llm:
        compilations.clear()
        sizes = np.random.default_rng(0).integers(8, 90, (6, 2))
        prompts = [(marker(QWEN) + "x" * n, [picture(n, *size)]) for n, size in enumerate(sizes)]
        assert len(ask(llm, prompts, logprobs=None)) == 6
    assert not compilations
