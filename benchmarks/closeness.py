"""How close today's models stay to float with no data: a decoder beside llama.cpp, and three sensitive encoders.

The float side is PyTorch's. The parts are `smollm2`, `modernbert`, `t5` and `dinov2`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import octavo
from benchmarks.models import MODELS, Setup, print_markdown, setup_from_arguments, spread
from benchmarks.peers import llama_build
from octavo.compiler.fidelity import divergences
from octavo.graph.ir import Array
from octavo.support.noise import SignalAndNoise

Logits = Callable[[list[int]], Array]

_TEXTS, _TOKENS, _SENTENCES, _IMAGES = 24, 256, 500, 100
_GOOD_COSINE = 0.97


def _in_llama(setup: Setup, file: Path) -> Logits:
    options = {"n_ctx": _TOKENS, "n_threads": setup.threads, "n_threads_batch": setup.threads}
    model = llama_build.bindings(setup).Llama(str(file), logits_all=True, verbose=False, **options)

    def logits(ids: list[int]) -> Array:
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)]

    return logits


def _in_octavo(model: octavo.Model, ids: list[int]) -> Array:
    return model.run({"input_ids": [ids]})[model.outputs[0]][0]


def _in_pytorch(model: torch.nn.Module, **inputs: object) -> Array:
    with torch.no_grad():
        return model(**{name: torch.as_tensor(value) for name, value in inputs.items()})[0][0].numpy()


def decoder(setup: Setup, name: str) -> None:
    exact = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    paragraphs = [row["text"] for row in setup.rows("wikitext2") if len(row["text"]) > 600]
    texts = [tokenizer(text)["input_ids"][:_TOKENS] for text in spread(paragraphs, _TEXTS)]
    expected = [_in_pytorch(exact, input_ids=[ids]) for ids in texts]
    files = {kind: llama_build.gguf_file(setup, name, kind) for kind in ("Q8_0", "Q4_0", "Q4_K_M")}
    rivals = [(f"llama.cpp {kind}", file, _in_llama(setup, file)) for kind, file in files.items()]
    for recipe in ("int8", "int4"):
        run = functools.partial(_in_octavo, setup.octavo(name, recipe))
        rivals.append((f"Octavo `{recipe}`", setup.octavo_file(name, recipe), run))
    table = []
    for label, file, logits in rivals:
        kl, same = [], []
        for ids, wanted in zip(texts, expected, strict=True):
            kl.append(divergences(wanted, found := logits(ids)))
            same.append(wanted.argmax(1) == found.argmax(1))
        figures = f"{np.concatenate(kl).mean():.4f}", f"{np.concatenate(same).mean():.1%}"
        table.append([label, f"{file.stat().st_size / 1e6:.1f}", *figures])
    print_markdown([f"{name}, on {sum(map(len, texts))} tokens", "MB", "KL", "top-1 agreement"], table)


def _encoder_row(name: str, pairs: list[tuple[Array, Array]]) -> list[str]:
    tokens, first, cosines = SignalAndNoise(), SignalAndNoise(), []
    for expected, found in pairs:
        tokens.add(expected, found)
        first.add(expected[0], found[0])
        cosines.append(expected[0] @ found[0] / np.linalg.norm(expected[0]) / np.linalg.norm(found[0]))
    good = f"{np.mean(np.array(cosines) >= _GOOD_COSINE):.1%}"
    return [name, str(len(pairs)), f"{tokens.decibels:.1f}", f"{first.decibels:.1f}", good, f"{min(cosines):.3f}"]


def text_encoder(setup: Setup, name: str) -> list[str]:
    exact, model = transformers.AutoModel.from_pretrained(MODELS[name], dtype=torch.float32), setup.octavo(name)
    exact = exact.get_encoder() if exact.config.is_encoder_decoder else exact
    rows = [row for data in ("sst2", "stsb") for row in spread(setup.rows(data), _SENTENCES // 2)]
    texts = [model.tokenizer.encode(row["text"]).ids for row in rows]
    return _encoder_row(name, [(_in_pytorch(exact, input_ids=[ids]), _in_octavo(model, ids)) for ids in texts])


def image_encoder(setup: Setup, name: str) -> list[str]:
    exact, model = transformers.AutoModel.from_pretrained(MODELS[name]), octavo.load(setup.octavo_file(name))
    processor, pairs = transformers.AutoImageProcessor.from_pretrained(MODELS[name]), []
    for row in spread(setup.images(), _IMAGES):
        pixels = processor(Image.open(row["image"]).convert("RGB"), return_tensors="pt")["pixel_values"]
        pairs.append((_in_pytorch(exact, pixel_values=pixels), model.run((pixels,))[model.outputs[0]][0]))
    return _encoder_row(name, pairs)


def main() -> None:
    setup = setup_from_arguments(__doc__)
    if setup.wants("smollm2"):
        decoder(setup, "smollm2")
    parts = {"modernbert": text_encoder, "t5": text_encoder, "dinov2": image_encoder}
    table = [measure(setup, name) for name, measure in parts.items() if setup.wants(name)]
    headers = "items", "dB over tokens", "dB on the first token", f"its cosine is {_GOOD_COSINE} or more", "worst"
    print_markdown(["model", *headers], table)


if __name__ == "__main__":
    main()
