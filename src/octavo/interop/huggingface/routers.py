"""Reads sentence-transformers' Router, which has a list of modules for each route, as one pipeline for each."""

from __future__ import annotations

import ast
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.errors import OctavoError
from octavo.interop.huggingface.repository import Repository
from octavo.interop.huggingface.sentence_files import ROUTER, Pipeline, SentenceModule, read_module
from octavo.interop.huggingface.unread import report_settings
from octavo.storage.contents import MAIN
from octavo.storage.task_settings import DOCUMENT, IMAGE, QUERY, TEXT

_FILE = "router_config.json"
_PARAMETERS = ("default_route", "allow_empty_key", "route_mappings")


def split_routes(repository: Repository, pipeline: Pipeline) -> dict[str, Pipeline]:
    """The pipelines by the names of their entries. The main one serves a call that names no route."""
    places = [place for place, module in enumerate(pipeline.modules) if module.kind == ROUTER]
    if not places:
        return {MAIN: pipeline}
    before, (router, *after) = pipeline.modules[: places[0]], pipeline.modules[places[0] :]
    structure, parameters = _read_router(repository, router)
    if len(places) > 1 or any(module.kind == ROUTER for modules in structure.values() for module in modules):
        raise OctavoError(f"{repository.name} has more than one Router, which Octavo lacks")
    mappings = _mappings(repository, parameters)
    if IMAGE in structure or any(modality not in (None, TEXT) for _, modality in mappings):
        raise OctavoError(f"the Router of {repository.name} has a route for other input than text, which Octavo lacks")

    def resolve(task: str | None) -> str | None:
        keys = ((task, TEXT), (task, None), (None, TEXT), (None, None))
        mapped = next((mappings[key] for key in keys if key in mappings), None)
        return mapped or next((name for name in (task, TEXT) if name in structure), None)

    default = resolve(None) or parameters.get("default_route") or next(iter(structure))
    tasks = dict.fromkeys([QUERY, DOCUMENT, *structure, *(task for task, _ in mappings if task)])
    served: dict[str, list[str | None]] = {default: [None] if resolve(None) or parameters.get("default_route") else []}
    for task in tasks:
        if route := resolve(task):
            served.setdefault(route, []).append(task)
    if missing := served.keys() - structure.keys():
        raise OctavoError(f"{_FILE} in {repository.name} names the route {missing.pop()!r}, which it does not have")
    return {
        MAIN if route == default else f"{route} route": replace(
            pipeline, modules=(*before, *structure[route], *after), routes=tuple(names)
        )
        for route, names in served.items()
    }


def _read_router(
    repository: Repository, router: SentenceModule
) -> tuple[dict[str, list[SentenceModule]], Mapping[str, Any]]:
    files = (posixpath.join(router.path, name) for name in (_FILE, "config.json"))  # the second is Asym's
    saved = next(filter(None, map(repository.settings, files)), {})
    types, structure, parameters = (saved.get(key) or {} for key in ("types", "structure", "parameters"))
    if not structure or not all(names and set(names) <= types.keys() for names in structure.values()):
        raise OctavoError(f"the Router of {repository.name} has no {_FILE} that lists the modules of each route")
    report_settings(f"{_FILE} in {repository.name}", parameters, _PARAMETERS)
    modules = {
        name: read_module(repository, {"type": kind, "path": posixpath.join(router.path, name)})
        for name, kind in types.items()
    }
    return {route: [modules[name] for name in names] for route, names in structure.items()}, parameters


def _mappings(repository: Repository, parameters: Mapping[str, Any]) -> dict[tuple[Any, Any], str]:
    """The route for each task and modality. The library saves such a pair as Python spells it."""
    try:
        pairs = [(ast.literal_eval(key), route) for key, route in (parameters.get("route_mappings") or {}).items()]
        return {(task, modality): route for (task, modality), route in pairs}
    except (ValueError, SyntaxError, TypeError):
        raise OctavoError(f"cannot read route_mappings in {_FILE} of {repository.name}") from None
