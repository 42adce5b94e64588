"""Finds which of two long texts has more tokens, without tokenizing all of either where it can."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

SPARE_TOKENS = 128  # more than a cut word can become
_SAMPLE_CHARACTERS = 4000
_WORDS_AT_ONCE = 1000
_SINGLE_SPACE = re.compile(r" (?<=\S )(?=\S)")


def with_more_tokens(count: Callable[[str], int], texts: Sequence[str]) -> int:
    """The index of the text with more tokens, or 1 if the two have as many."""
    if texts[0] == texts[1]:
        return 1
    samples = [text[:_SAMPLE_CHARACTERS] for text in texts]
    if all(count_by_words(count, sample) == count(sample) for sample in samples):  # no token spans a space
        count = functools.partial(count_by_words, count)
    wider = int(len(texts[1]) > len(texts[0]))
    narrow, start = count(texts[1 - wider]), texts[wider][: 2 * len(texts[1 - wider])]
    if len(start) < len(texts[wider]) and count(start) > narrow + SPARE_TOKENS:
        return wider
    wide = count(texts[wider])
    if wide == narrow:
        return 1
    return wider if wide > narrow else 1 - wider


def count_by_words(count: Callable[[str], int], text: str) -> int:
    """What `count` gives for a text, from tokenizing each different word once."""
    first, *others = _SINGLE_SPACE.split(text)
    by_frequency = defaultdict(list)
    for word, frequency in Counter(others).items():
        by_frequency[frequency].append(word)
    total, lead = count(first), count("a")  # words follow another, since a text's first is tokenized differently
    for frequency, words in by_frequency.items():
        for start in range(0, len(words), _WORDS_AT_ONCE):
            total += frequency * (count(" ".join(["a", *words[start : start + _WORDS_AT_ONCE]])) - lead)
    return total
