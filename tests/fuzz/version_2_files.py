"""Damages what format version 2 added: entries and their routes, generation settings, and the newer casts."""

import contextlib
import functools

import msgspec
from graphs import noise

import octavo
from fuzz import damage, oracle
from fuzz.generated import BATCH, TOKENS, any_inputs
from fuzz.models import V2, compiled, load_parts, parts_of, use
from octavo.data.samples.sample_images import made_up_image
from octavo.generation.options import SETTINGS
from octavo.graph.builder import Builder
from octavo.graph.ir import Input, Limits, Type
from octavo.model import contents_of, entry_of
from octavo.storage import schema
from octavo.tasks.registry import TASKS

WEIGHTS = (
    *("nf4:group64", "nf4:channel", "nvfp4", "uint4:group32", "int4:group64:asymmetric", "uint2:group32"),
    *("int8:group32", "uint8:channel", "uint8:group128:float16", "int8:block4x32", "int6:channel", "int8:channel"),
)
INPUTS = ("uint8:token", "int8:group32", "nvfp4")
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
TOKENS_OR_COUNTS = (*damage.NUMBERS, 1, 2, 5, 40, 262, 263, 511, 512, 513)


@functools.cache
def released(name):
    return octavo.load(V2 / f"{name}.octavo")


def with_new_casts(chance):
    """A table and two layers, wide enough to be rotated."""
    builder, width = Builder(), chance.choice((64, 128, 192, 70))
    builder.limits = {"batch": Limits(), "tokens": Limits(most=80)}
    ids = builder.input("input_ids", Input(Type("int64", (BATCH, TOKENS))))
    x = builder.emit("embedding", ids, builder.constant(noise(chance.random(), 20, width)), None)
    for columns in (width, chance.choice((3, 64, 70))):
        x = builder.emit("linear", x, builder.constant(noise(chance.random(), columns, width) / 8), None)
    rules = [octavo.Rule(family="linear", weight=chance.choice(WEIGHTS))]
    rules.append(
        octavo.Rule(family="linear", rotate=True)
        if width % 64 == 0 and chance.random() < 0.5
        else octavo.Rule(family="linear", input=chance.choice(INPUTS))
    )
    return compiled(chance, builder.graph({"y": x}), octavo.Recipe("int8", rules))


def spell_out(record, kind):
    """Adds the fields that a file leaves out, so that damage can fall on them too."""
    for field in msgspec.structs.fields(kind):
        if not field.required:
            default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            record.setdefault(field.name, list(default) if isinstance(default, tuple) else default)
    return record


def damage_cast(chance, document, tensors):
    graph = document["entries"]["main"]["graph"]
    casts = [cast for node in graph["nodes"] for cast in node.get("casts", {}).values()]
    cast, roll = spell_out(chance.choice(casts or [{}]), schema.Cast), chance.random()
    if roll < 0.2:
        cast["format"] = chance.choice((*WEIGHTS, *INPUTS))
    elif roll < 0.3:
        cast[chance.choice(("rotated", "centred"))] ^= True
    elif roll < 0.45:
        field = chance.choice(("scale", "zero_point", "offset", "multiplier", "second_scale"))
        cast[field] = chance.choice([None, *graph["constants"]])
    elif roll < 0.55:
        damage.damage_document(chance, chance.choice((casts, document["constants"])))
    else:
        name = chance.choice(sorted(tensors))
        tensors[name] = damage.damaged_array(chance, tensors[name])


def damage_generation(chance, document):
    settings, roll = spell_out(document.setdefault("generation", {}), schema.Generation), chance.random()
    if roll < 0.5:
        for name in chance.sample(sorted(SETTINGS), chance.randint(1, 4)):
            number = chance.choice(TOKENS_OR_COUNTS)
            values = number, number, [number], [[number]], chance.choice(damage.FLOATS), chance.choice(damage.ANYTHING)
            settings["defaults"][name] = chance.choice(values)
    elif roll < 0.6:
        settings["positions"] = chance.choice(TOKENS_OR_COUNTS)
    elif roll < 0.7:
        settings["encoder_output"] = chance.choice([None, *document["entries"]["main"]["graph"]["outputs"]])
    else:
        damage.damage_document(chance, settings)


def damage_entries(chance, document):
    entries, roll = document["entries"], chance.random()
    name, other = chance.choice(sorted(entries)), chance.choice([*entries, "decoder"])
    settings = spell_out(entries[name].get("settings", {}), schema.Settings)
    if roll < 0.15:
        entries[name], entries[other] = entries.get(other, entries[name]), entries[name]
    elif roll < 0.25:
        entries[name]["settings"] = entries.get(other, {}).get("settings")
    elif roll < 0.35:
        settings["task"] = chance.choice(sorted(TASKS))
    elif roll < 0.45:
        settings["routes"][chance.choice(("query", "document", "text", "image"))] = other
    elif roll < 0.55:
        number, flag = chance.choice(TOKENS_OR_COUNTS), chance.random() < 0.5
        added = {
            "expansion": {"token": chance.choice(TOKENS_OR_COUNTS), "length": number, "is_attended": flag},
            "token_filter": {"kept" if flag else "skipped": [number]},
            "route_lengths": {"query" if flag else "document": number},
            "max_active_dims": number,
            "chat": {"template": "{{ messages[-1].content }}", "has_parts": flag},
        }
        settings.update([chance.choice(list(added.items()))])
    elif roll < 0.8:
        damage.damage_document(chance, settings)
    else:
        for node in entries[name]["graph"]["nodes"]:
            node.pop("origin", None)  # or most changes would fall on these
        damage.damage_document(chance, entries[name]["graph"])
    return name


def check_entry(chance, model, name):
    graph = entry_of(model, name).graph
    inputs = any_inputs(chance, graph.extract(graph.outputs))
    oracle.check_each_step(graph, inputs)


def check_routes(model):
    for route in model.routes or [None]:
        takes_images = route == "image" or entry_of(model).kind.takes_images
        items = [made_up_image(0, 30, 41)] * 2 if takes_images else ["the cat sat", "a dog? " * 50]
        options = {**entry_of(model).kind.sample_options, **({"route": route} if route else {})}
        assert len(model.predict(items, **options)) == 2


def check_generating(model):
    """Two prompts together give what each gives alone."""
    prompts = ["Once upon a time", CHAT if contents_of(model).generation.templates else [5, 6]]
    together = model.generate(prompts, max_new_tokens=4, seed=1)
    alone = [model.generate([prompt], max_new_tokens=4, seed=1)[0] for prompt in prompts]
    assert repr(together) == repr(alone) and all(1 <= len(result["token_ids"]) <= 4 for result in together)


def version_2_files(chance, folder):
    path, roll = folder / "model.octavo", chance.random()
    if roll < 0.4:
        document, tensors = parts_of(with_new_casts(chance))
        damage_cast(chance, document, tensors)
        return use(chance, load_parts(document, tensors, path))
    if roll < 0.65:
        document, tensors = parts_of(released(chance.choice(("llama", "llama", "bart", "bart", "entries"))))
        damage_generation(chance, document)
        return check_generating(load_parts(document, tensors, path))
    document, tensors = parts_of(released(chance.choice(("bart", "colbert", "entries", "llama", "siglip", "splade"))))
    name = damage_entries(chance, document)
    model = load_parts(document, tensors, path)
    # Each is tried whatever the others say, since one way into a model may be refused while another is open.
    with contextlib.suppress(octavo.OctavoError):
        check_entry(chance, model, name)
    if contents_of(model).generation:
        with contextlib.suppress(octavo.OctavoError):
            check_generating(model)
    return check_routes(model)
