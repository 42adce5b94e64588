"""The items on which compiling is checked end to end. Preprocessing goes wrong at its edges, so most are awkward."""

from __future__ import annotations

from typing import Any

import numpy as np

from octavo.data.samples import sample_text
from octavo.data.samples.sample_images import made_up_image
from octavo.tasks.sentence_tasks import SentenceTask
from octavo.tasks.task import TextTask

_LONGEST = 600  # tokens; past the usual limit of 512, and past most sliding windows
_MOST_SPECIAL_TOKENS = 6
_SHORT_TEXTS = (
    "",
    "x",
    "  MIXED Case,\ttabs\nand   spaces; don't 3.14! ",
    "Café naïve Straße 北京 Привет مرحبا 🙂",
)


def awkward_texts(task: TextTask, only_pairs: bool = False) -> dict[str, Any]:
    """Texts, or pairs of them, by a description of each."""
    passage, settings, tokenizer = sample_text.FOR_CHECKING[0], task.settings, task.tokenizer.backend
    mask = tokenizer.id_to_token(settings.mask_id) if task.needs_mask and settings.mask_id is not None else None
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    spelled = " and ".join([token for token in special if token != mask][:_MOST_SPECIAL_TOKENS])
    texts = {f"the text {text!r}": text for text in (passage.sentences[0], *_SHORT_TEXTS, f"See {spelled} here.")}
    if isinstance(task, SentenceTask):  # the other tasks read all of a long text, where the libraries cut it
        texts["a long text"] = _long_text(task, min(_LONGEST, 2 * (settings.max_length or _LONGEST)))
    if mask:
        return {label: f"{text} {mask}." for label, text in texts.items() if _fits(task, f"{text} {mask}.")}
    pairs = {
        f"a pair with {label}": (passage.question, text)
        for label, text in texts.items()
        if text or isinstance(task, SentenceTask)
    }
    if "a long text" in texts:
        pairs["a pair that starts with a long text"] = (texts["a long text"], passage.question)
    if task.needs_pair or only_pairs:
        return pairs
    texts = {label: text for label, text in texts.items() if isinstance(task, SentenceTask) or _fits(task, text)}
    return texts | (dict([*pairs.items()][:2]) if task.fields[1] else {})


def _fits(task: TextTask, text: str) -> bool:
    return task.settings.max_length is None or len(task.tokenizer.encode(text).ids) <= task.settings.max_length


def _long_text(task: TextTask, tokens: int) -> str:
    text = " ".join(passage.text for passage in (*sample_text.FOR_CHECKING, *sample_text.FOR_STATISTICS))
    return text[: len(text) * tokens // max(tokens, len(task.tokenizer.encode(text).ids))]


def awkward_images() -> dict[str, Any]:
    """PIL images by a description of each."""
    import PIL.Image

    wide, tall = (PIL.Image.fromarray(made_up_image(seed, *size)) for seed, size in enumerate([(150, 317), (53, 31)]))
    clear = wide.convert("RGBA")
    clear.putalpha(PIL.Image.fromarray(np.array(wide)[..., 0]))
    return {"a wide image": wide, "a small grey image": tall.convert("L"), "a transparent image": clear}
