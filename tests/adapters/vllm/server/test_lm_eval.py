"""lm-evaluation-harness through `vllm serve`, against its own transformers back end."""

import json

import pytest

from tests.helpers import servers
from tests.helpers.models import assert_close

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Australia": "Canberra",
    "Iceland": "Reykjavík",
    "Burkina Faso": "Ouagadougou",
}


def tasks(folder):
    cities = list(CAPITALS.values())
    rows = ({"country": c, "city": CAPITALS[c], "index": i} for i, c in enumerate(CAPITALS))
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "capitals.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common["doc_to_text"] = "The capital of {{country}} is"
    choose = {"output_type": "multiple_choice", "doc_to_choice": cities, "doc_to_target": "index"}
    write = {"output_type": "generate_until", "doc_to_target": " {{city}}"}
    write["generation_kwargs"] = {"until": [".", ","], "max_gen_toks": 12, "do_sample": False}
    return [
        {"task": "choose", **common, **choose, "metric_list": [{"metric": "acc"}]},
        {"task": "write", **common, **write, "metric_list": [{"metric": "exact_match"}]},
    ]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_likelihoods_and_texts_equal_those_of_transformers(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval.tasks

    def evaluate(back_end, **arguments):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            back_end, arguments, tasks(tmp_path), device="cpu", task_manager=manager
        )
        samples, scores = found["samples"], found["results"]
        logps = [[logp for logp, _ in each["filtered_resps"]] for each in samples["choose"]]
        texts = [each["filtered_resps"] for each in samples["write"]]
        return logps, texts, scores["choose"]["acc,none"], scores["write"]["exact_match,none"]

    with servers.serving(smollm, tmp_path, *servers.FEW_SHAPES) as server:
        url = f"{server.url}/v1/completions"
        ours = evaluate("local-completions", model="m", base_url=url, tokenizer=smollm)
    theirs = evaluate("hf", pretrained=smollm, dtype="float32")
    assert_close(ours[0], theirs[0], 1e-3)
    assert ours[1:] == theirs[1:] and ours[2] > 0.5
