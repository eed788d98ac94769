"""Embeddings and scores from a real `vllm serve`, against sentence-transformers'."""

import base64

import numpy as np
import openai
import pytest
import torch
from sentence_transformers.base.modules import Dense, Normalize

from maxtext_vllm.adapters.vllm.server import body_fields
from tests.helpers import sentence_models, servers
from tests.helpers.models import assert_close
from tests.helpers.sentence_models import PAIR, TEXTS, TOLERANCE

FLAGS = "--enforce-eager", "--max-num-seqs", "4", "--max-num-batched-tokens", "16"
CHAT = [{"role": "user", "content": "w3 w9"}]


def embeddings(server, texts, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        answer = client.embeddings.create(model="m", input=texts, **options)
    return [each.embedding for each in answer.data]


def answer_of(server, route, **fields):
    status, answer = server.ask(route, **fields)
    assert status == 200, answer
    return answer


def scores(server, query, documents, **fields):
    """Returns those of `/score`, and checks that `/rerank` has the same."""
    scored = answer_of(server, "score", queries=query, documents=documents, **fields)["data"]
    ranked = answer_of(server, "rerank", query=query, documents=documents, **fields)["results"]
    given = [each["score"] for each in scored]
    assert [each["index"] for each in ranked] == np.argsort(given)[::-1].tolist()
    assert_close([each["relevance_score"] for each in ranked], sorted(given)[::-1], TOLERANCE)
    return given


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": ["a"], "add_generation_prompt": True}, "no effect on a plain input"),
        ({"input": "a", "messages": CHAT}, "alternatives"),
        ({"input": "a", "embed_dtype": "float16"}, "no effect on floats"),
        ({"input": "a", "padding": "max_length"}, "padding has no effect"),
        ({"input": "a", "input_type": "query"}, "'input_type' is not a field"),
        ({"input": [CHAT], "add_generation_prompt": True}, None),
        ({"input": "a", "embed_dtype": "float16", "encoding_format": "base64"}, None),
    ],
)
def test_fields_that_would_be_ignored(fields, message):
    problem = body_fields.problem_with("/v1/embeddings", fields)
    assert message in problem if message else problem is None


@pytest.mark.slow
def test_qwen3_embedding(tmp_path):
    folder, model = sentence_models.qwen3_embedding(tmp_path)
    expected = model.encode(TEXTS)
    overrides = "--hf-overrides", '{"matryoshka_dimensions": [8]}'
    with servers.serving(folder, tmp_path, *FLAGS, *overrides) as server:
        assert_close(embeddings(server, TEXTS), expected, TOLERANCE)
        assert_close(embeddings(server, TEXTS, encoding_format="float"), expected, TOLERANCE)
        short = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        assert_close(embeddings(server, TEXTS, dimensions=8), short, TOLERANCE)
        ids = model.tokenizer(TEXTS).input_ids
        assert_close(embeddings(server, ids), expected, TOLERANCE)

        form = {"encoding_format": "base64", "endianness": "big"}
        (packed,) = answer_of(server, "v1/embeddings", input=TEXTS[0], **form)["data"]
        assert_close(
            np.frombuffer(base64.b64decode(packed["embedding"]), ">f4"), expected[0], TOLERANCE
        )
        (chat,) = answer_of(server, "v1/embeddings", messages=CHAT)["data"]
        (same,) = embeddings(server, model.tokenizer.apply_chat_template(CHAT).input_ids)
        assert_close(chat["embedding"], same, TOLERANCE)

        texts = [*TEXTS, TEXTS[0] + " " + TEXTS[0]]  # This route truncates by default.
        queries = answer_of(server, "v2/embed", texts=texts, input_type="query")["embeddings"]
        assert_close(queries["float"], model.encode_query(texts), TOLERANCE)
        assert_close(scores(server, TEXTS[1], TEXTS), expected @ expected[1], TOLERANCE)

        refused = [
            ("v1/embeddings", {"input": "w3", "dimensions": 4}, "Matryoshka dimensions [8]"),
            ("v1/embeddings", {"input": texts[-1]}, "maximum context length is 64"),
            ("v1/embeddings", {"input": [3, 256]}, "outside the vocabulary"),
            ("v2/embed", {"texts": TEXTS, "input_type": "other"}, "document, query"),
            ("rerank", {"query": "w3", "documents": TEXTS, "instruction": "w4"}, "instruction has"),
        ]
        for route, fields, message in refused:
            status, answer = server.ask(route, **fields)
            assert status == 400 and message in answer["error"]["message"], answer


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_cross_encoder(tmp_path):
    source = sentence_models.decoder(tmp_path / "decoder", chat_template=PAIR)
    model = sentence_models.cross_encoder(tmp_path / "m", source, 12, 11)
    expected = model.predict([(TEXTS[1], text) for text in TEXTS], prompt="w14")
    with servers.serving(tmp_path / "m", tmp_path, *FLAGS) as server:
        assert_close(scores(server, TEXTS[1], TEXTS, instruction="w14"), expected, TOLERANCE)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_late_interaction(tmp_path):
    source = sentence_models.decoder(tmp_path / "decoder")
    model = sentence_models.embedder(tmp_path / "m", source, "lasttoken", Normalize())
    rows = model.encode(TEXTS, output_value="token_embeddings")
    rows = [torch.nn.functional.normalize(each) for each in rows]
    expected = [(rows[1] @ each.T).amax(1).sum() for each in rows]
    task = "--pooler-config", '{"task": "token_embed"}'
    with servers.serving(tmp_path / "m", tmp_path, *FLAGS, *task) as server:
        assert_close(scores(server, TEXTS[1], TEXTS), expected, TOLERANCE)
        (pooled,) = answer_of(server, "pooling", input=TEXTS[0])["data"]
    assert_close(pooled["data"], rows[0], TOLERANCE)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_real_model(smollm, tmp_path):
    torch.manual_seed(0)
    settings = {"prompts": {"query": "Find a passage."}, "default_prompt_name": "query"}
    layers = Dense(576, 128), Normalize()
    model = sentence_models.embedder(tmp_path / "m", smollm, "mean", *layers, **settings)
    texts = ["What is the capital of France?", "Größe, 大小 and size. " * 12, " ", ""]
    with servers.serving(tmp_path / "m", tmp_path, *FLAGS) as server:
        assert_close(embeddings(server, texts), model.encode(texts), TOLERANCE)
