"""The end-to-end check: the model in float must answer as the library that defines it does.

Comparing the graph with the module that Octavo loaded cannot see a wrong class, output, pooling, template or
tokenization, since both sides would share the mistake. Here the other side shares nothing but the model's files.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.errors import OctavoError, SourceWarning, first_line
from octavo.interop.judge import Answer, Judge
from octavo.support.extras import importing_extra
from octavo.support.quiet import quiet
from octavo.tasks.loaded_entry import LoadedEntry

_LEAST_NORM = 1e-3  # below it, answers are as good as zero


class _NoVerdictError(Exception):
    """The judge cannot answer for this model, for the reason given."""


def check_agreement(
    name: str, entry: LoadedEntry, judges: Sequence[Judge], inputs: Callable[[], Sequence[Any]]
) -> str | None:
    """Raises unless the first judge that can answer agrees, and says which that was. `inputs` are for `run`."""
    for judge in judges:
        if (items := judge.items(entry)) is None:
            items = {f"sample {place}": sample for place, sample in enumerate(inputs()[:4])}
        try:
            count = _compare(name, entry, judge, items)
            return f"{judge.name}, on {count} input{'' if count == 1 else 's'}"
        except _NoVerdictError as reason:
            warnings.warn(f"{name} was not checked against {judge.package}: {reason}", SourceWarning, stacklevel=2)
    return None


def _compare(name: str, entry: LoadedEntry, judge: Judge, items: Mapping[str, Any]) -> int:
    """How many items agree. One that either side refuses is left out, since a refusal misleads nobody."""
    # Octavo goes first, since only it holds a chat template to limits.
    found = dict(zip(items, judge.in_octavo(entry, list(items.values())), strict=True))
    answered = {label: answer for label, answer in found.items() if not isinstance(answer, OctavoError)}
    if not answered:
        refusal = next(iter(found.values()), "no sample fits it")
        raise OctavoError(f"{name} answers none of the check's inputs: {getattr(refusal, 'reason', refusal)}")
    expected = _ask(judge, {label: items[label] for label in answered})
    scale = max(_LEAST_NORM, *(_norm(np.concatenate([np.ravel(x) for x in one.values()])) for one in expected.values()))
    for label, theirs in expected.items():
        if fault := _difference(answered[label], theirs, scale, judge.tolerance):
            raise OctavoError(
                f"before any rounding, {name} does not answer as {judge.name} does: for {label}, {fault}. Octavo "
                "misreads something in its files, so nothing was compiled."
            )
    return len(expected)


def _ask(judge: Judge, items: Mapping[str, Any]) -> dict[str, Answer]:
    expected, failures = {}, []
    try:
        with importing_extra("the check", judge.extra):
            importlib.import_module(judge.package.replace("-", "_"))
    except OctavoError as error:
        raise _NoVerdictError(error) from error
    with quiet():
        try:
            answer = judge.open()
        except Exception as error:
            raise _NoVerdictError(f"it cannot load the model ({first_line(error)})") from error
        for label, item in items.items():
            try:
                expected[label] = answer(item)
            except Exception as error:
                failures.append(error)
    if not expected:
        raise _NoVerdictError(f"it fails on every input ({first_line(failures[0])})")
    return expected


def _norm(values: Any) -> float:
    return float(np.linalg.norm(np.nan_to_num(np.asarray(values, np.float64), nan=0, posinf=0, neginf=0)))


def _difference(ours: Answer, theirs: Answer, scale: float, tolerance: float) -> str | None:
    """How two answers differ, if by more than rounding. Where the library's is NaN, there is nothing to agree with."""
    errors = []
    for key, values in theirs.items():
        if key not in ours:
            return f"Octavo's answer lacks {key!r}"
        expected, found = np.ravel(values).astype(np.float64), np.ravel(ours[key]).astype(np.float64)
        if expected.size != found.size:
            return f"it gives {found.size:,} values, and not {expected.size:,}"
        counted = np.isfinite(expected) & ~np.ma.getmaskarray(found)
        errors.append(np.asarray(found)[counted] - expected[counted])
    error = np.linalg.norm(np.concatenate(errors)) / scale
    return None if error <= tolerance else f"they differ by {error:.1%} of the answers' size"
