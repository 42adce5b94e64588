"""Reads request bodies with msgspec, and describes them for OpenAPI. A field is honoured, harmless or refused."""

from __future__ import annotations

import difflib
import functools
import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from starlette.requests import Request

from octavo.errors import OctavoError, unknown
from octavo.server.limits import Limits
from octavo.server.outline import outline_of
from octavo.server.replies import Refusal
from octavo.server.service import service_of

# Clients send these, and none bears on the values in an answer.
_HARMLESS = frozenset(("user", "request_id", "priority", "metadata", "keep_alive", "encoding_format"))
_HARMLESS_OPTIONS = frozenset(("wait_for_model", "use_cache", "use_gpu"))  # of Hugging Face's hosted API
# What our routes, or other services, call the fields that would change an answer.
_ASK_FOR_SOMETHING = """
    input inputs texts query documents passages options parameters dimensions normalize prompt_name input_type
    truncate truncation truncation_direction truncation_side truncate_prompt_tokens truncate_dim raw_scores
    return_text top_k top_n return_documents function_to_apply activation aggregation_strategy prompt instruction task
    max_length max_tokens max_tokens_per_doc max_chunks_per_doc output_dimension output_dtype embedding_types
    precision quantization pooling normalized normalize_embeddings late_chunking add_special_tokens stride targets
    candidate_labels rank_fields route max_active_dims relevant_spans multi_label hypothesis_template per_token
""".split()  # noqa: SIM905
_NOT_AN_OBJECT = "the body must be a JSON object in valid Unicode, sent with Content-Type: application/json"
_NESTING, _MOST_FIELDS = 64, 256
_IMAGE_STARTS = (
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"RIFF",
    b"GIF8",
    b"BM",
    b"II*",
    b"MM\0",
    b"\0\0\0\x1cftyp",
    b"\0\0\0 ftyp",
)
_LIKENESS = 0.85  # of a misspelling


class Body(msgspec.Struct, kw_only=True):
    """A route's fields."""

    model: str | None = None

    is_closed: ClassVar[bool] = False  # whether any unknown field is an error


class TruncatingBody(Body, kw_only=True):
    truncate: bool | None = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    default_side: ClassVar[str | None] = None  # None is the tokenizer's

    def truncation_options(self) -> dict[str, Any]:
        """The options of `predict`."""
        side = self.truncation_direction.lower() if self.truncation_direction else self.default_side
        return {"truncate": self.truncate, "truncation_side": side}


B = TypeVar("B", bound=Body)


async def read_body(http: Request, kind: type[B]) -> B:
    return as_body(flattened(await read_fields(http), kind), kind)


def _media_type(http: Request) -> str:
    return http.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_image(http: Request) -> bytes | None:
    """The body, if it is an image's file. `InferenceClient` sends that of a bytes object with no type."""
    media_type, body = _media_type(http), await http.body()
    is_untyped = media_type in ("", "application/octet-stream") and body.startswith(_IMAGE_STARTS)
    return body if media_type.startswith("image/") or is_untyped else None


async def read_fields(http: Request) -> dict[str, Any]:
    """The body's JSON object."""
    media_type = _media_type(http) or "application/json"
    if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
        raise OctavoError(_NOT_AN_OBJECT)  # any web page can make a browser post plain text
    service, text = service_of(http), await http.body()
    return await service.aside(len(text), lambda: _parse(text, service.limits))


def _parse(text: bytes, limits: Limits) -> dict[str, Any]:
    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":
            text = text.decode(encoding).encode()
        if len(text) > limits.max_values or text.count(b"[") + text.count(b"{") > _NESTING:
            _check_outline(text, limits)
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise OctavoError(f"{_NOT_AN_OBJECT} ({error})") from None


def _check_outline(text: bytes, limits: Limits) -> None:
    depth, values = outline_of(text)
    if depth > _NESTING:
        raise OctavoError(f"the body is nested more than {_NESTING} deep")
    if values > limits.max_values:
        raise Refusal(422, f"the body has {values:,} values, too many for the limit of {limits.max_items:,} items")


def flattened(fields: Mapping[str, Any], kind: type[Body] = Body, others: Collection[str] = ()) -> dict[str, Any]:
    """The fields with those under `parameters` beside them, since clients put an option in either place.

    Gateways and clients add fields of their own at the top. Those are dropped, unless they look like an option.
    """
    known = {*_fields_of(kind), *others, *_ASK_FOR_SOMETHING}
    if len(fields) > _MOST_FIELDS:
        raise OctavoError(f"the body has more than {_MOST_FIELDS} fields")
    flat = {
        name: value
        for name, value in fields.items()
        if kind.is_closed or name in known or difflib.get_close_matches(name[:80], known, 1, _LIKENESS)
    }
    for name, value in (as_type("parameters", flat.pop("parameters", None), dict[str, Any] | None) or {}).items():
        if flat.get(name) is None:
            flat[name] = value
        elif value not in (None, flat[name]):
            raise OctavoError(f"{name[:80]} is given twice, with different values")
    return flat


def as_body(fields: Mapping[str, Any], kind: type[B], others: Collection[str] = ()) -> B:
    """The fields as a route's body. `others` are those that the caller reads itself."""
    declared, values = _fields_of(kind), {}
    for name, field in declared.items():
        if name in fields:
            values[name] = as_type(name, fields[name], field.type)
        elif field.required:
            raise OctavoError(f"{name}: field required")
    for name, value in fields.items():
        if name not in declared and name not in others and not _is_harmless(name, value):
            raise unknown("parameter", name[:80], [*declared, *others])
    return kind(**values)


def _is_harmless(name: str, value: object) -> bool:
    if name == "options" and isinstance(value, dict):
        return value.keys() <= _HARMLESS_OPTIONS
    return value is None or name in _HARMLESS


def as_type(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=kind not in (bool, bool | None))  # a flag may be 1 or "true"
    except msgspec.ValidationError:  # whose message may quote the input, which can be large or private
        raise misshapen(name) from None


def misshapen(name: str) -> OctavoError:
    return OctavoError(f"{name} has the wrong type or shape. /docs describes it.")


@functools.cache
def _fields_of(kind: type[Body]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def described(kind: type[Body]) -> dict[str, Any]:
    """A route's `openapi_extra`. FastAPI can describe only the bodies that it parses itself."""
    _, schemas = msgspec.json.schema_components([kind], ref_template="{name}")

    def written_out(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {key: written_out(value) for key, value in (schemas[part["$ref"]] if "$ref" in part else part).items()}

    content = {"application/json": {"schema": written_out(schemas[kind.__name__])}}
    return {"requestBody": {"required": True, "content": content}}
