"""What a release promises. Never write the files in v1 again: they stand for those that users have."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import octavo
from octavo.cli import app
from octavo.debugging import report
from octavo.exporting import ExportReport
from octavo.integrations import langchain, llama_index
from octavo.server.app import _ROUTERS

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "v1/outputs.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_model_of_version_1_opens_whole_and_gives_its_bits(name, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    monkeypatch.chdir(HERE / "v1")
    octavo.load(f"{name}.octavo").save(tmp_path / "again.octavo")
    for model in (octavo.load(f"{name}.octavo"), octavo.load(tmp_path / "again.octavo")):
        results = json.dumps(model.predict(RECORDED[name]["items"]), default=lambda array: array.tolist())
        assert (model.task, json.loads(results)) == (RECORDED[name]["task"], RECORDED[name]["results"])


def test_a_recipe_of_version_1_opens_whole():
    recipe = octavo.Recipe.load(HERE / "v1/recipe.yaml")
    assert (recipe.base, recipe.ranges, len(recipe.rules)) == ("int8", "minmax", 5)
    assert recipe.rules[2] == octavo.Rule(
        family="linear", module="*.layer.1.intermediate", weight="mxfp4", input="float8_e4m3:token", mask="2:4"
    )
    assert recipe == octavo.load(HERE / "v1/classifier.octavo").recipe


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
        for module in (octavo, octavo.ops, langchain, llama_index)
        for name in module.__all__
    }
    for name, value in (named | {"Report": report.Report, "ExportReport": ExportReport}).items():
        yield described(name, value)
        if inspect.isclass(value):
            members = {**dict.fromkeys(inspect.get_annotations(value)), **vars(value)}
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
