"""vLLM's detokenizer, as patched, against the text from which the tokens were made."""

import types

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm import SamplingParams

from maxtext_vllm.compat.vllm.front_end.detokenizer import detokenizer_for
from tests.helpers import byte_tokens

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
BYTE_LEVEL, BYTE_FALLBACK = byte_tokens.byte_level(), byte_tokens.byte_fallback()
CHARACTERS = st.sampled_from([" ", " a", "b", "é", "€", "本", "😀", UNFINISHED, "<s>"])
BYTE_LEVEL_WORDS = {word: token for token, word in enumerate(byte_tokens.WORDS, 259)}
BYTE_FALLBACK_WORDS = {b" a": 260, b" ": 259, b"b": 261}


def spelt(text, words):
    """Pairs of a token and its bytes."""
    left = text.encode()
    while left:
        known = {b"<s>": byte_tokens.BOS, **words, left[:1]: words.get(left[:1], left[0])}
        word = max((word for word in known if left.startswith(word)), key=len)
        yield known[word], word
        left = left[len(word) :]


def streamed(tokenizer, prompt, tokens, **options):
    request = types.SimpleNamespace(
        request_id="r", prompt_token_ids=prompt, sampling_params=SamplingParams(**options)
    )
    detokenizer = detokenizer_for(tokenizer, request)
    pieces = []
    for token in tokens:
        detokenizer.update([token], False)
        pieces.append(detokenizer.get_next_output_text(False, delta=True))
    return "".join(pieces)


@pytest.mark.parametrize(
    ("tokenizer", "words"),
    [(BYTE_LEVEL, BYTE_LEVEL_WORDS), (BYTE_FALLBACK, BYTE_FALLBACK_WORDS)],
    ids=["byte level", "byte fallback"],
)
@settings(max_examples=300)
@given(characters=st.lists(CHARACTERS, max_size=12), skip=st.booleans())
def test_wherever_the_prompt_is_cut_the_answer_is_the_rest(tokenizer, words, characters, skip):
    text = "".join(["b", *characters, "b"])
    tokens, spellings = map(list, zip(*spelt(text, words), strict=True))
    for cut in range(1, len(tokens)):
        read = b"".join(spellings[:cut])
        rest = text[len(read.decode(errors="ignore")) :]
        got = streamed(tokenizer, tokens[:cut], tokens[cut:], skip_special_tokens=skip)
        expected = rest.replace("<s>", "") if skip else rest
        if rest.startswith(UNFINISHED) and read != read.decode(errors="ignore").encode():
            # U+FFFD itself is cut, so no text tells its parts from the whole.
            got, expected = got.lstrip(UNFINISHED), expected.lstrip(UNFINISHED)
        assert got == expected, cut


def test_whole_characters_of_a_last_token_are_not_held_back():
    assert streamed(BYTE_LEVEL, [*b"a"], [*b"b", BYTE_LEVEL_WORDS[b" \xe2"]]) == "b "


def test_the_librarys_stream_repeats_such_a_prompt():
    """When this fails, drop the patch."""
    stream = tokenizers.decoders.DecodeStream(ids=[*b"secret \xe2"])
    assert "secret" in stream.step(BYTE_LEVEL.backend_tokenizer, ord("x"))
