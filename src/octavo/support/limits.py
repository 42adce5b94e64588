"""The most that a file may ask for. Each is far above what real models need. docs/reference/limits.md lists them."""

from __future__ import annotations

from octavo.errors import OctavoError

NODES = 100_000
EXPANSION = 65_536
ENTRIES = 64  # of one model
RANK = 8
ELEMENTS = 2**40  # of one tensor
SIZE_CHARACTERS = 1000  # of a size's expression, multiplied out
NESTING = 64  # of a YAML file
YAML_BYTES = 8 << 20
YAML_VALUES = 1_000_000  # with every alias written out
RULES = 10_000
TEMPLATE_CHARACTERS = 100_000  # of a chat template
TEMPLATE_SECONDS = 2  # of CPU time, for one rendering
TEMPLATE_VALUE = 1 << 20  # characters in one of its values, beyond a multiple of its input
TOKENIZER_GROWTH = 2**16
COMPUTED_ELEMENTS = 2**26  # that importing may work out, beyond a few times what the file holds


def check(count: int, most: int, subject: str, what: str) -> None:
    if count > most:
        raise OctavoError(f"{subject} has more than {most:,} {what}, which is Octavo's limit")
