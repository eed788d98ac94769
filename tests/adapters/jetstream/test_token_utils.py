import json
import sys

import numpy as np
import pytest
import tokenizers
import transformers

from maxtext_vllm.adapters.jetstream import token_utils
from maxtext_vllm.adapters.jetstream.engine_api import ResultTokens
from maxtext_vllm.adapters.jetstream.token_utils import HuggingFaceTokenizer, TokenizerParameters
from maxtext_vllm.errors import ConfigError
from tests.helpers import models


def test_520_tokens_in_chunks_of_256():
    chunks, lengths, positions = token_utils.chunk_and_pad_tokens(
        np.arange(2, 521), 1, 0, True, 256, prefill_lengths=[64, 128, 256]
    )
    assert (list(map(len, chunks)), lengths) == ([256, 256, 64], [256, 256, 8])
    assert np.concatenate(chunks).tolist() == [*range(1, 521), *[0] * 56]
    assert np.hstack(positions)[0].tolist() == [*range(520), *[519] * 56]


def test_padding_takes_the_least_bucket_and_never_cuts():
    sizes = [len(token_utils.pad_tokens([5] * n, 1, 0)[0]) for n in (32, 63, 64)]
    assert sizes == [64, 64, 128]
    with pytest.raises(ValueError, match="too long: 9 tokens"):
        token_utils.pad_tokens([5] * 8, 1, 0, max_prefill_length=8)


@pytest.mark.parametrize("bos", [True, False])
def test_a_prompt_gets_one_bos_or_none(bos, tmp_path):
    models.write_tokenizer(tmp_path, bos=bos)

    def encode(text, chat=False, **options):
        tokenizer = HuggingFaceTokenizer(TokenizerParameters(str(tmp_path), use_chat_template=chat))
        tokens, length = tokenizer.encode(text, prefill_lengths=[8], **options)
        assert len(tokens) == 8
        return tokens[:length].tolist()

    assert encode("w7") == [1] * bos + [7]
    assert encode("<s> w7") == [1, 7]
    assert encode("w7", is_bos=False) == [7]
    assert encode("w7", chat=True) == [1] * bos + [4, 7, 5]


def ids_of(folder, text, **options):
    tokens, length = HuggingFaceTokenizer(TokenizerParameters(str(folder), **options)).encode(text)
    return tokens[:length].tolist()


@pytest.mark.parametrize(("added", "expected"), [("$A", [7]), ("<s> $A </s>", [1, 7, 2])])
def test_the_tokenizer_decides_on_special_tokens_and_a_template_adds_none(
    added, expected, tmp_path
):
    theirs = models.write_tokenizer(tmp_path)
    theirs.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        added, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    theirs.chat_template = "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    theirs.save_pretrained(tmp_path)
    assert ids_of(tmp_path, "w7") == theirs.encode("w7") == expected
    assert ids_of(tmp_path, "w7", use_chat_template=True) == [7]


def test_without_torch_a_class_that_rebuilds_tokenizer_json_gives_its_ids(tmp_path, monkeypatch):
    vocabulary = {"<|endoftext|>": 0, "1": 1, "2": 2, "12": 3}
    file = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    file.save(str(tmp_path / "tokenizer.json"))
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("12")
    assert expected != file.encode("12").ids
    monkeypatch.delitem(sys.modules, "torch")
    assert ids_of(tmp_path, "12") == expected
    with pytest.raises(ConfigError, match="Found no tokenizer"):
        ids_of(tmp_path.parent, "12")
    assert "torch" not in sys.modules


def test_a_real_tokenizer_and_template_equal_transformers(smollm):
    theirs, text = transformers.AutoTokenizer.from_pretrained(smollm), 'Héllo, "世界" = 1234\n'
    ours = HuggingFaceTokenizer(TokenizerParameters(smollm, use_chat_template=True))
    tokens, length = ours.encode(text)
    messages = [{"role": "user", "content": text}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens[:length].tolist() == expected
    assert ours.decode(expected) == theirs.decode(expected, skip_special_tokens=True)


def test_either_end_token_completes_its_row(tiny_llama):
    tokenizer = HuggingFaceTokenizer(TokenizerParameters(str(tiny_llama), end_tokens=(2, 3)))
    result = ResultTokens(np.array([[2, 1, 1], [3, 1, 1], [7, 1, 1], [7, 1, 9], [0, 0, 1]]))
    samples, complete = token_utils.process_result_tokens(
        tokenizer, range(5), 8, result, np.zeros(5, bool)
    )
    assert complete.tolist() == [True, True, False, True, True]
    assert samples == [([], [2]), ([], [3]), (["w7"], [7]), ([], []), ([], [])]
