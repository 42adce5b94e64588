"""An encoder-decoder against CTranslate2 in int8, greedy and with four beams."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from typing import Any

import numpy as np

from benchmarks.generation.engines import CTranslator, OctavoTranslator, Prompts
from benchmarks.isolation import Isolated
from benchmarks.models import Setup, print_markdown, spread
from octavo.compiler.fidelity import divergences

_ROUNDS, _SOURCES, _TOKENS = 3, 8, 32  # both engines are held to that many new tokens, so they do the same work


def _seconds(engine: Any, sources: Prompts, batch: int, beams: int) -> float:
    began = time.perf_counter()
    for first in range(0, len(sources), batch):
        engine.translate(sources[first : first + batch], beams, _TOKENS)
    return time.perf_counter() - began


def _greedy_logits(engine: Any, source: list[int]) -> Any:
    return engine.greedy_logits(source, _TOKENS)


def race_text_to_text(setup: Setup, name: str) -> None:
    import ctranslate2
    import torch
    import transformers

    origin, folder = setup.location(name), setup.cache / "peers" / name / "ctranslate2"
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(origin).convert(str(folder), quantization="int8", force=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin)
    exact = transformers.AutoModelForSeq2SeqLM.from_pretrained(origin, dtype=torch.float32)
    texts = {
        "a sentence": [f"translate English to German: {row['text']}" for row in spread(setup.rows("sst2"), _SOURCES)],
        "a paragraph": [f"summarize: {row['context']}" for row in spread(setup.rows("squad"), _SOURCES)],
    }
    sources = {kind: tokenizer(given)["input_ids"] for kind, given in texts.items()}

    def divergence(engine: Isolated) -> float:
        """Along its own greedy answers."""
        found = []
        for source in itertools.chain(*sources.values()):
            ids, logits = engine.call(_greedy_logits, source)
            with torch.no_grad():
                wanted = exact(torch.tensor([source]), decoder_input_ids=torch.tensor([[0, *ids[:-1]]])).logits[0]
            found.append(divergences(wanted.numpy(), logits))
        return float(np.concatenate(found).mean())

    # As workers and threads for each. On a small model, CTranslate2's threads can cost more than they give.
    settings = list(dict.fromkeys([(1, setup.threads), (1, 1), (setup.threads, 1)]))
    table, words = [], tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    with contextlib.ExitStack() as stack:
        ours, *theirs = (stack.enter_context(contextlib.closing(Isolated())) for _ in range(1 + len(settings)))
        ours.load(OctavoTranslator, setup.octavo_file(name), setup.threads)
        for engine, setting in zip(theirs, settings, strict=True):
            engine.load(CTranslator, folder, words, *setting)
        kl = [f"{divergence(engine):.4f}" for engine in (ours, theirs[0])]
        for (kind, ids), batch, beams in itertools.product(sources.items(), (1, _SOURCES), (1, 4)):
            rounds = [[one.call(_seconds, ids, batch, beams) for one in (ours, *theirs)] for _ in range(_ROUNDS)]
            own, *others = (_SOURCES * _TOKENS / statistics.median(times) for times in zip(*rounds, strict=True))
            other, (workers, threads) = max(zip(others, settings, strict=True))
            figures = f"{own:.0f}", kl[0], f"{other:.0f}", kl[1], f"{workers} x {threads}", f"{own / other:.2f}x"
            table.append([f"from {kind}", str(batch), str(beams), *figures])
    headers = "Octavo, tokens/s", "KL", "CTranslate2", "KL", "its best workers x threads", "lead"
    print_markdown([name, "at once", "beams", *headers], table)
