"""What a release promises. Never write the files in v1 again: they stand for those that users have.

Commit cd7375b gives every result that is recorded there. The models with a task are random one- or two-layer
transformers from `octavo.compile`. The others were put together with its graph builder, an output for each case:

- `primitives` has every primitive and elementwise function, with usual and unusual attributes.
- `kernels` has every format that has a kernel, in products, attention, tables and convolutions.
- `formats` has emulated formats of many widths, and a cast in every slot.

No result depends on the CPU. The products that run in NumPy are of numbers so short that any order of sums is exact,
attention's probabilities there are rounded far from a tie, and each perplexity is within 0.25 ULP of the true `exp`.
"""

import inspect
import json
import pickle
from pathlib import Path

import pytest
import safetensors
import typer
from releases.fixtures import CHECKS, GRAPHS, PREDICTIONS, V1

import octavo
from octavo.cli import app
from octavo.debugging import report
from octavo.exporting import ExportReport
from octavo.integrations import langchain, llama_index, sentence_transformers
from octavo.server.app import _ROUTERS

HERE = Path(__file__).parent

# All that version 1 can hold. Later additions do not belong here.
VERSION_1 = {
    "primitives": "argsort attention broadcast concat conv convert cumsum dropout elementwise embedding gather "
    "identity linear matmul norm pool range recurrent reduce reshape slice softmax transpose",
    "functions": "abs add and cos div equal erf exp floor floor_div gelu gelu_tanh hardswish less less_equal log "
    "maximum minimum mul neg not or pow relu round sigmoid silu sin sqrt sub tanh where",
    "encodings": "plain packed blocks",
    "slots": "bias input key multiplier output probabilities product query residual scores value weight weights",
    "tasks": "embedding fill-mask image-classification image-embedding language-modeling question-answering rerank "
    "text-classification token-classification",
}


@pytest.mark.parametrize("name", [*PREDICTIONS, *GRAPHS])
def test_a_model_of_version_1_opens_whole_and_gives_its_bits(name, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    monkeypatch.chdir(V1)
    model = octavo.load(f"{name}.octavo")
    model.save(tmp_path / "again.octavo")
    for same in (model, octavo.load(tmp_path / "again.octavo"), pickle.loads(pickle.dumps(model))):
        assert same.isa == isa
        CHECKS[name](same, name)


def read_header(name):
    with safetensors.safe_open(V1 / f"{name}.octavo", "np") as file:
        return json.loads(file.metadata()["octavo"])


def test_the_files_cover_all_of_version_1():
    headers = [read_header(name) for name in (*PREDICTIONS, *GRAPHS)]
    assert {header["version"] for header in headers} == {1}
    models = [header["model"] for header in headers]
    nodes = [node for model in models for node in model["nodes"]]
    constants = [constant for model in models for constant in model["constants"].values()]
    assert {
        "primitives": {node["op"] for node in nodes},
        "functions": {node["attrs"]["function"] for node in nodes if node["op"] == "elementwise"},
        "encodings": {constant["encoding"] for constant in constants},
        "slots": {slot for node in nodes for slot in node.get("casts", {})},
        "tasks": {model["settings"]["task"] for model in models if "settings" in model},
    } == {kind: set(names.split()) for kind, names in VERSION_1.items()}
    widths = {constant["bits"] for constant in constants if constant["encoding"] == "packed"}
    assert widths == {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 31, 32}


def test_a_recipe_of_version_1_opens_whole():
    recipe = octavo.Recipe.load(V1 / "recipe.yaml")
    assert (recipe.base, recipe.ranges, len(recipe.rules)) == ("int8", "minmax", 5)
    assert recipe.rules[2] == octavo.Rule(
        family="linear", module="*.layer.1.intermediate", weight="mxfp4", input="float8_e4m3:token", mask="2:4"
    )
    assert recipe == octavo.load(V1 / "classifier.octavo").recipe


def described(name, value):
    if not inspect.isfunction(value):
        return name
    signature = inspect.signature(value)
    parameters = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def is_public(owner, member):
    """Some classes have members that only Octavo's own code is meant to use."""
    if owner == "octavo.Format":
        return member in ("bits_per_value", "cast", "parse")
    if member == "__init__":
        return owner not in ("octavo.Model", "Report", "ExportReport")
    return member == "__call__" or not member.startswith(("_", "model_", "changes_nothing", "needs_calibration"))


def public_surface():
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (octavo, octavo.ops, langchain, llama_index, sentence_transformers)
        for name in module.__all__
    }
    for name, value in (named | {"Report": report.Report, "ExportReport": ExportReport}).items():
        yield described(name, value)
        if inspect.isclass(value):
            members = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
            if name.startswith(sentence_transformers.__name__):  # these inherit most of theirs
                members = {member: inspect.getattr_static(value, member) for member in dir(value)}
            for member in sorted(members):
                if is_public(name, member):
                    yield described(f"{name}.{member}", getattr(members[member], "__func__", members[member]))
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["octavo", name, *("/".join([*own.opts, *own.secondary_opts]) for own in command.params)])
    yield from (
        f"{method} {route.path}" for router in _ROUTERS for route in router.routes for method in sorted(route.methods)
    )


def test_the_public_names_arguments_flags_and_routes():
    """Add what is new to the list. What is on it may never go, or change its meaning."""
    assert list(public_surface()) == (HERE / "public.txt").read_text().splitlines()
