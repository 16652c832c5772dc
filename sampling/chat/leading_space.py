"""SentencePiece marks the first word of a text as if a space came before it. A chat is encoded a part at a time."""

from typing import Any

STAGES = ("normalizer", "pre_tokenizer", "decoder")
LISTS = ("normalizers", "pretokenizers", "decoders")


def without_word_mark(description: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `tokenizer.json`, changed so that encoding adds no such mark, and decoding removes none."""
    return description | {stage: _unmarked(description.get(stage), stage) for stage in STAGES}


def _unmarked(step: dict[str, Any] | None, stage: str) -> dict[str, Any] | None:
    if step is None or (step["type"], stage) in (("Prepend", "normalizer"), ("Strip", "decoder")):
        return None
    if step["type"] == "Metaspace":
        return step | {"prepend_scheme": "never"}
    if step["type"] == "ByteLevel" and stage == "pre_tokenizer":
        return step | {"add_prefix_space": False}
    inner = {name: [_unmarked(each, stage) for each in step[name]] for name in LISTS if name in step}
    return step | {name: [each for each in steps if each] for name, steps in inner.items()}
