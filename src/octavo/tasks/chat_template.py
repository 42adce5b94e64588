"""Renders a model's chat template as transformers does, in Jinja's sandbox and under limits of time and size.

The sandbox keeps a template from reaching Python's objects, but not from looping or allocating without end, and a
model file is untrusted. So each loop round and each operation that makes a value is metered, and the few operations
whose result can be far larger than their operands are estimated before they run.
"""

from __future__ import annotations

import contextvars
import functools
import json
import re
import time
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jinja2
from jinja2 import ext, nodes, sandbox, utils, visitor

from octavo.errors import OctavoError, first_line
from octavo.support import limits

T = TypeVar("T")

_FILTERS = """abs capitalize count d default dictsort e escape first float indent int items join last length list lower
    map max min reject rejectattr replace reverse safe select selectattr sort string title trim unique upper
    wordcount""".split()  # noqa: SIM905
_STRING_METHODS = """capitalize count endswith find format index isalnum isalpha isdigit islower isspace isupper join
    lower lstrip partition removeprefix removesuffix replace rfind rindex rpartition rsplit rstrip split splitlines
    startswith strip title upper""".split()  # noqa: SIM905
_MAKE_VALUES = (nodes.Call, nodes.Filter, nodes.BinExpr, nodes.Concat, nodes.List, nodes.Dict, nodes.Getitem)
_ITEM_SIZE = 8  # what a place in a list counts as, in characters
_GROWTH = 16  # how many times its input's size a template's values may be, beyond the fixed limit
_VALUES_AT_THE_LIMIT = 32  # all that a rendering makes may add up to this many of the largest value


def _size(value: object, most: float = float("inf")) -> int:
    """About how many characters a value holds. It stops counting past `most`, since lists can share their parts."""
    total, waiting = 0, [value]
    while waiting and total <= most:
        part = waiting.pop()
        if isinstance(part, dict | list | tuple | range):
            total += _ITEM_SIZE * len(part)
            waiting += [*part, *part.values()] if isinstance(part, dict) else part
        elif isinstance(part, str):
            total += len(part)
        elif isinstance(part, int) and part.bit_length() > 64:
            raise OctavoError("it makes a number of more than 64 bits")
    return total


class _Meter:
    """What one rendering may still spend."""

    def __init__(self, inputs: object) -> None:
        self._largest = limits.TEMPLATE_VALUE + _GROWTH * _size(inputs)
        self._left, self._deadline = _VALUES_AT_THE_LIMIT * self._largest, time.thread_time() + limits.TEMPLATE_SECONDS

    def allow(self, size: int) -> None:
        if size > self._largest or size > self._left:
            raise OctavoError("it makes too much text")
        if time.thread_time() > self._deadline:
            raise OctavoError(f"it runs for more than {limits.TEMPLATE_SECONDS} s")

    def charge(self, value: T) -> T:
        self.allow(size := _size(value, self._largest))
        self._left -= size
        return value

    def watch(self, value: T) -> T:
        self.allow(0)
        return value


_meter: contextvars.ContextVar[_Meter] = contextvars.ContextVar("meter")


def _expected_size(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """A bound on the result, or the work, of a filter or a string's method that can multiply its operands' sizes."""
    widest = max((abs(part) if isinstance(part, int) else len(str(part)) for part in arguments), default=0)
    match name:
        case "replace" if len(arguments) > 1:
            return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
        case "join":
            return len(subject) * widest
        case "format":
            if re.search(r"\{\w*[^\w{}]", subject.replace("{{", "")):  # a width or a lookup
                raise OctavoError("it formats with more than plain fields")
            return subject.count("{") * widest
        case "indent":
            return (len(str(subject).splitlines()) + 1) * widest
        case "tojson":
            return (_size(subject) // _ITEM_SIZE + 1) * widest * limits.NESTING
        case "strip" | "lstrip" | "rstrip" | "trim" | "rfind" | "rindex" | "rpartition" | "rsplit":  # quadratic in time
            return len(str(subject)) * (widest // 1024)
    return 0


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test that is metered also when `map` or `select` calls it."""
    first = int(hasattr(function, "jinja_pass_arg"))  # its subject comes after the context

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        given = list(arguments)
        if name == "join":
            given[first] = list(given[first])
        keywords = [options[key] for key in sorted(options, reverse=True)]  # which puts replace's old before its new
        _meter.get().allow(_expected_size(name, given[first], [*given[first + 1 :], *keywords]))
        result = function(*given, **options)
        if isinstance(result, types.GeneratorType):  # a chain of lazy filters would run with no meter
            return iter(_meter.get().charge(list(result)))
        return _meter.get().charge(result)

    return call


def _refused(name: str, *arguments: object, **options: object) -> None:
    raise OctavoError(f"it uses the filter {name!r}, which Octavo lacks")


class _Metering(visitor.NodeTransformer):
    """Sends each loop round, test, new value and piece of output through the meter."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.CallBlock):
            node.call = next(node.call.find_all(nodes.Call))  # which must stay a bare call
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("watch", nodes.Const(0))))
            node.test = node.test and _through("watch", node.test)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("charge", part) for part in node.nodes]
        if isinstance(node, nodes.Compare) or (isinstance(node, nodes.Getitem) and not node.find(nodes.Slice)):
            return _through("watch", node)
        is_new = isinstance(node, _MAKE_VALUES) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        return _through("charge", node) if is_new else node


def _through(check: str, value: nodes.Node) -> nodes.Expr:
    return nodes.Filter(value, f"meter {check}", [], [], None, None, lineno=value.lineno)


class _GenerationTag(ext.Extension):
    """`{% generation %}`, which marks the assistant's text for training and renders as its contents."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can change after they were measured


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> None:
    raise OctavoError(f"it says {str(message)[:300]!r}")


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
        self.optimized = False  # or constant expressions would run while compiling, with no meter
        filters = {name: self.filters[name] for name in _FILTERS} | {"tojson": _to_json}
        # The others fail only when they run, since a template may have one in a branch that is never taken.
        refused: dict[str, Any] = {name: functools.partial(_refused, name) for name in self.filters}
        self.filters = refused | {name: _metered(name, function) for name, function in filters.items()}
        self.filters["meter charge"] = jinja2.pass_context(lambda _, value: _meter.get().charge(value))
        self.filters["meter watch"] = jinja2.pass_context(lambda _, value: _meter.get().watch(value))
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(name, function) for name, function in tests.items()}
        self.globals = {"range": sandbox.safe_range, "dict": dict, "namespace": _Namespace, "joiner": utils.Joiner}
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float | type):
            return isinstance(obj, str) and attr in _STRING_METHODS
        return attr != "fromkeys" and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        text, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(text, str) and name == "join":
            joined = self.call_filter("join", items := list(arguments[0]), [text], context=context)  # which is metered
            return joined if type(text) is str else function(items)  # text that is marked safe escapes the items
        given = [*arguments, *(value for key, value in options.items() if key not in ("_loop_vars", "_block_vars"))]
        _meter.get().charge(given)  # a macro gets them as a value
        _meter.get().allow(_expected_size(name, text, given) if isinstance(text, str) else 0)
        result = super().call(context, function, *arguments, **options)
        return list(result) if name in ("items", "keys", "values") else result  # a view would hide its size

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or (operator == "%" and isinstance(left, str)):
            raise OctavoError(f"it uses {operator} in a way that could make too much text")
        for count, repeated in ((left, right), (right, left)):
            if operator == "*" and isinstance(count, int):
                _meter.get().allow(count * _size(repeated))
        return super().call_binop(context, operator, left, right)


def _strftime_now(format: str) -> str:
    limits.check(len(format), 100, "a date's format", "characters")
    return time.strftime(format)


class ChatTemplate:
    """A compiled template. `variables` are those that each rendering gets, such as the special tokens."""

    def __init__(self, source: str, variables: Mapping[str, object]) -> None:
        limits.check(len(source), limits.TEMPLATE_CHARACTERS, "the chat template", "characters")
        self._variables = {"add_generation_prompt": False, "tools": None, "documents": None, **variables}
        try:
            environment = _Sandbox()
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except Exception as error:  # Python's own compiler has limits too
            raise OctavoError(f"cannot read the model's chat template: {first_line(error)}") from error

    def render(self, messages: Iterable[Mapping[str, object]], **variables: object) -> str:
        given = {**self._variables, **variables, "messages": list(messages)}
        token = _meter.set(meter := _Meter(given))
        try:
            return meter.charge(self._template.render(given))
        except Exception as error:
            raise OctavoError(f"the model's chat template fails: {first_line(error)}") from error
        finally:
            _meter.reset(token)
