"""Decides whether a .pt2 file is only data.

PyTorch's loader unpickles parts of the file, evaluates its sizes as Python, loads its libraries, and writes its names
into generated code. So a file passes only if all of those are of the plain kinds that `torch.export.save` writes.
"""

from __future__ import annotations

import ast
import functools
import io
import json
import re
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export.pt2_archive import PT2ArchiveReader
from torch.utils._sympy import functions as size_functions

_PLAIN_FILE = re.compile(r"archive_\w+|byteorder|\.data/\w+|extra/.*|data/(weights/weight|constants/tensor)_\d+")
_NAME = re.compile(r"[\w.\-/ ]*")  # nothing that could call, assign, or end a string or a line
_FREE_TEXT = ("metadata", "as_string", "as_strings", "guards_code", "torch_version")
_KEYED_BY_NAMES = ("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values")
_ON_SIZES = re.compile(
    r"_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|and_|or_|eq|ne|lt|le|gt|ge)"
    r"|torch\._?sym_(int|float|not|min|max|ite|sum|sqrt)|math\.(ceil|floor|trunc)"
)
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|quantized_decomposed|torchao|higher_order)(\.\w+){1,2}", re.ASCII)
_TOUCHES_FILES = ("from_file", "save")
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop)
_SIZE_SYNTAX = (*_ARITHMETIC, ast.Constant, ast.keyword, ast.Name, ast.Load)


class NotOnlyDataError(Exception):
    """The file has something that could run code, which the message names."""


def screen(path: Path) -> None:
    with PT2ArchiveReader(str(path)) as archive:  # PyTorch's own reader, so that both see the same files
        for name in archive.get_file_names():
            if re.fullmatch(r"models/\w+\.json", name):
                _check_graph(json.loads(archive.read_string(name)), "")
            elif re.fullmatch(r"data/(weights|constants)/\w+_config\.json", name):
                for key, payload in json.loads(archive.read_string(name))["config"].items():
                    is_plain = not payload["use_pickle"] and re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"])
                    _require(is_plain and _NAME.fullmatch(key), "the pickled or oddly named tensor", key)
            elif re.fullmatch(r"data/sample_inputs/\w+\.pt", name):
                _require(_holds_only_tensors(archive.read_bytes(name)), "pickled objects in", name)
            else:
                _require(_PLAIN_FILE.fullmatch(name), "the file", name)


def _require(holds: object, kind: str, found: str) -> None:
    if not holds:
        raise NotOnlyDataError(f"{kind} {found[:80]!r}")


def _holds_only_tensors(pickled: bytes) -> bool:
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), weights_only=True)
    except Exception:
        return False
    return True


def _check_graph(value: Any, key: str) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _require(_is_size(name) if key == "range_constraints" else _NAME.fullmatch(name), "the name", name)
            if name not in _FREE_TEXT or key in _KEYED_BY_NAMES:
                _check_graph(item, name)
    elif isinstance(value, list):
        for item in value:
            _check_graph(item, key)
    elif not isinstance(value, str):
        return
    elif key == "expr_str":
        _require(_is_size(value), "the size", value)
    elif key in ("target", "as_operator"):
        _require(_is_operator(value), "a call of", value)
    elif key in ("in_spec", "out_spec"):
        _require(_is_plain_structure(json.loads(value)), "a class or an odd key in the structure", value)
    elif key in ("name", "as_name"):  # these become variables
        _require(re.fullmatch(r"\w*", value), "the name", value)
    else:
        _require(_NAME.fullmatch(value), "the name", value)


def _is_plain_structure(spec: Any) -> bool:
    """Whether it names no module to import, and has only plain keys."""
    if isinstance(spec, dict):
        return spec.keys() <= {"type", "context", "children_spec"} and all(map(_is_plain_structure, spec.values()))
    if isinstance(spec, str) and not _NAME.fullmatch(spec):
        return spec[:1] in "[{" and _is_plain_structure(json.loads(spec))
    return not isinstance(spec, list) or all(map(_is_plain_structure, spec))


def _is_operator(name: str) -> bool:
    if not _OPERATOR.fullmatch(name):
        return bool(_ON_SIZES.fullmatch(name))
    parts = name.split(".")[1:]
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), parts, torch)
    return isinstance(found, torch._ops.OpOverload | torch._ops.HigherOrderOperator) and parts[2] not in _TOUCHES_FILES


def _is_size(text: str) -> bool:
    def is_plain(node: ast.AST) -> bool:
        match node:
            case ast.Constant(str(name)):  # which SymPy would evaluate in turn
                return bool(re.fullmatch(r"\w+|-?[\d.]+(e[-+]?\d+)?", name))
            case ast.Call(ast.Name(name)):
                kind = getattr(size_functions, name, None) or getattr(sympy, name, None)
                return isinstance(kind, type) and issubclass(kind, sympy.Basic)
        return isinstance(node, _SIZE_SYNTAX)

    return all(map(is_plain, ast.walk(ast.parse(text, mode="eval").body)))
