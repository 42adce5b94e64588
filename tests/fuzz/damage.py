"""Small random changes to a document, an array, a text or bytes."""

import copy
import re

import numpy as np

NUMBERS = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 16, 65, 255, 65537, 2**20, 2**31, 2**35, 2**61, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1e-45, 1e-30, 3e38, 1e300, float("inf"), float("nan"))
WORDS = (
    "",
    "batch",
    "tokens",
    "tokens*tokens",
    "tokens - 1",
    "floordiv(tokens, 0)",
    "min(batch, -1)",
    "-1",
    "1,0",
    "0",
    "../x",
    "\0",
    "\ud800",
    "é" * 300,
    "int4:group1",
    "1e999",
    "*",
    "[",
)
ANYTHING = (None, True, [], [1], [[]], {}, {"": 1}, 10**30, *NUMBERS[::4], *FLOATS[::3], *WORDS[:3])


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(item)


def other_number(chance, number):
    return chance.choice((chance.choice(NUMBERS), number + 1, number - 1, 2 * number, number // 2))


def damage_document(chance, document, skipped=()):
    """In place. Most changes keep a value's type, since those get furthest."""
    for _ in range(chance.choice((1, 1, 1, 2, 4))):
        places = [(holder, key) for holder, key in places_in(document) if key not in skipped]
        if not places:
            return
        # Each kind of field is as likely as any other, however many there are of it.
        by_kind = {}
        for holder, key in places:
            by_kind.setdefault(key if isinstance(key, str) and key.isidentifier() else type(holder[key]), []).append(
                (holder, key)
            )
        alike = chance.choice(list(by_kind.values())) if chance.random() < 0.5 else places
        holder, key = chance.choice(alike)
        old, roll = holder[key], chance.random()
        if roll < 0.1:
            del holder[key]
        elif roll < 0.2:
            holder[key] = copy.deepcopy(chance.choice(ANYTHING))
        elif roll < 0.25 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(old))
        elif roll < 0.65 or isinstance(old, list | dict | None):
            donor, own = chance.choice([(h, k) for h, k in alike if type(h[k]) is type(old)])
            holder[key] = copy.deepcopy(donor[own])
        else:
            holder[key] = _like(chance, old)


def _like(chance, old):
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return other_number(chance, old)
    return (
        chance.choice(FLOATS)
        if isinstance(old, float)
        else chance.choice((chance.choice(WORDS), damaged_text(chance, old)))
    )


def damaged_text(chance, text, words=WORDS):
    numbers = list(re.finditer(r"\d+", text))
    if numbers and chance.random() < 0.5:
        found = chance.choice(numbers)
        return f"{text[: found.start()]}{other_number(chance, int(found[0][:20]))}{text[found.end() :]}"
    start = chance.randint(0, len(text))
    return text[:start] + chance.choice(words) + text[start + chance.choice((0, 0, 1, 3)) :]


def damaged_array(chance, array):
    array, roll = np.array(array), chance.random()
    if roll < 0.1:
        return array.reshape(-1)[: array.size - 1] if chance.random() < 0.5 else array.reshape(1, *array.shape)
    if roll < 0.2:
        return np.zeros(array.shape, chance.choice(("float32", "int64", "bool", "uint8", "float64")))
    if array.size:
        place = slice(None) if roll < 0.4 else chance.randrange(array.size)
        with np.errstate(all="ignore"):
            value = np.array(chance.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)).astype(array.dtype)
        array.reshape(-1)[place] = value
    return array


def damaged_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(min(len(data), chance.choice((16, 2000, len(data)))) or 1)
        data[start : start + chance.choice((1, 1, 1, 0, 9, len(data)))] = chance.randbytes(chance.choice((1, 1, 1, 0)))
    return bytes(data)
