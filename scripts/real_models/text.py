"""Text encoders and language models."""

from __future__ import annotations

from pathlib import Path

from real_models.sources import SENTENCES, Inputs, export, from_hub


def _tokens(repository: str, sentences: list[str], **options: bool) -> Inputs:
    from transformers import AutoTokenizer

    return dict(AutoTokenizer.from_pretrained(repository)(sentences, return_tensors="np", **options))


def minilm(file: str, path: Path) -> Inputs:
    from_hub("Xenova/all-MiniLM-L6-v2", file, path)
    return _tokens("sentence-transformers/all-MiniLM-L6-v2", SENTENCES, padding=True, return_token_type_ids=True)


def t5_encoder(path: Path) -> Inputs:
    from transformers import T5EncoderModel

    name = "google-t5/t5-small"
    return export(
        T5EncoderModel.from_pretrained(name, attn_implementation="eager"),
        _tokens(name, SENTENCES, padding=True),
        ["last_hidden_state"],
        path,
    )


def language_model(name: str, opset: int, path: Path) -> Inputs:
    """From opset 23, the exporter writes Attention nodes."""
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype="float32")
    return export(module, _tokens(name, SENTENCES[:1]), ["logits"], path, opset)
