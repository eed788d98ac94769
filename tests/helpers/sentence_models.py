"""Tiny embedding models and rerankers, in folders that sentence-transformers writes."""

import json

from tests.helpers import models
from tests.helpers.models import TOKENS

TOLERANCE = 1e-4
PROMPTS = {"query": "w20 w21 w22 ", "document": "w23 "}
CHAT = (
    "<s>{% for m in messages %} {{ 'w6' if m.role == 'system' else 'w4' }} {{ m.content }} w7"
    "{% endfor %}{% if add_generation_prompt %} w5 w8{% endif %}"
)
PAIR = (
    "<s>{% for m in messages %} {{ {'system': 'w6', 'query': 'w9', 'document': 'w10'}[m.role] }} "
    "{{ m.content }}{% endfor %} w7 w5 w8"
)


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.clip(3))


TEXTS = [words(TOKENS[0, :40]), words(TOKENS[1, :7]), words(TOKENS[1, 9:10])]


def decoder(folder, family="qwen3", chat_template=None):
    """Its tokenizer ends each text with a token, as Qwen3-Embedding's does."""
    import tokenizers

    models.copy_of(family, folder)
    tokenizer = models.write_tokenizer(folder)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    # sentence-transformers finds a template's end with this word, which must differ from others.
    zero = tokenizers.Regex(r"\b0\b")
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace(zero, "w3")
    tokenizer.chat_template = chat_template
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def _transformer(source, **options):
    from sentence_transformers.base.modules import Transformer

    exact = {"dtype": "float32", "attn_implementation": "eager", "experts_implementation": "eager"}
    return Transformer(str(source), model_kwargs=exact, **options)


def embedder(folder, source, mode, *layers, include_prompt=True, transformer=None, **settings):
    """Returns the model, and writes it. Each of `layers` is a module."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    first = _transformer(source, **transformer or {})
    pooling = Pooling(first.get_embedding_dimension(), mode, include_prompt)
    model = SentenceTransformer(modules=[first, pooling, *layers], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def cross_encoder(folder, source, true_id, false_id, **settings):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore

    modules = [
        _transformer(source, transformer_task="text-generation"),
        LogitScore(true_id, false_id),
    ]
    model = CrossEncoder(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def qwen3_embedding(root):
    """Returns a folder in Qwen3-Embedding's form, and sentence-transformers' reading of it.

    It has the older files, bare tensor names and no head. Its chat template is not to be used.
    """
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Normalize

    folder = root / "embedding"
    source = decoder(root / "decoder", chat_template=CHAT)
    width = embedder(folder, source, "lasttoken", Normalize()).get_embedding_dimension()
    names = "Transformer", "Pooling", "Normalize"
    modules = json.loads((folder / "modules.json").read_text())
    switches = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    older = {
        "modules.json": [
            module | {"type": f"sentence_transformers.models.{name}"}
            for module, name in zip(modules, names, strict=True)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, **switches},
        "sentence_bert_config.json": {"max_seq_length": 64, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "similarity_fn_name": "cosine"},
    }
    for name, values in older.items():
        (folder / name).write_text(json.dumps(values))
    (folder / "2_Normalize/config.json").unlink()
    change(folder / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=False)
    return folder, SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
