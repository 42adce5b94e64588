"""What PyTorch's exports say of where a node came from, in a program and in an ONNX file alike."""

from __future__ import annotations

import re
from pathlib import PurePath

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def source_line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch itself, with its file by name only."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    return f"{PurePath(outside[-1][0]).name}:{outside[-1][1]}" if outside else ""
