"""Tokenizers that spell any text in bytes, so that a token can end within a character."""

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

PAD, BOS, EOS = 256, 257, 258
SPECIAL = ["<pad>", "<s>", "</s>"]
# These follow the special tokens. Some hold the end of one character and the start of another.
WORDS = [b"ab", b" a", "é".encode(), b" \xe2", b"\x82\xac", b"\xac\xe2", b"\xac b"]
SIZE = 259 + len(WORDS)


def spelling(token):
    return bytes([token]) if token < PAD else b"" if token <= EOS else WORDS[token - EOS - 1]


def byte_level():
    """As GPT-2's and Qwen's. Token n is byte n."""
    letters = bytes_to_unicode()
    words = ["".join(letters[byte] for byte in word) for word in WORDS]
    names = [*(letters[byte] for byte in range(256)), *SPECIAL, *words]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return _wrapped(inner)


def byte_fallback():
    """As Llama 2's and Gemma's. Token n is byte n, and the words are `▁`, `▁a` and `b`."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *SPECIAL, "▁", "▁a", "b"]
    vocabulary = {name: number for number, name in enumerate(names)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return _wrapped(inner)


def _wrapped(inner):
    pad, bos, eos = SPECIAL
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=pad, bos_token=bos, eos_token=eos
    )
