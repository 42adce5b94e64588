"""The bytes that one token adds to a text, which need not be whole characters."""

from __future__ import annotations

import re

from octavo.tasks.tokenizer import TextTokenizer

# Byte-level BPE spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)))
}


def token_bytes(tokenizer: TextTokenizer, token: int) -> bytes:
    alone, piece = tokenizer.decode([token], skip_special_tokens=False), tokenizer.backend.id_to_token(token) or ""
    if "\ufffd" in alone and (fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece)):
        return bytes.fromhex(fallback[1])
    if "\ufffd" in alone and _BYTES.keys() >= set(piece):
        return bytes(map(_BYTES.__getitem__, piece))
    # Some decoders drop the space that starts a text, and the second of two keeps it.
    return tokenizer.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()
