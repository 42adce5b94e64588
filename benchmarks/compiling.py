"""The peak memory and the time of `octavo compile`, on a Llama shape of 1.5B random weights. Each recipe is a part."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.models import MODELS, Setup, print_markdown, setup_from_arguments

_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 23,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
# In a process of its own, since a child's peak memory starts from its parent's.
_SAVE = """
import json, sys, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
config = transformers.LlamaConfig(vocab_size=len(tokenizer), **json.loads(sys.argv[3]))
tokenizer.save_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
"""


def _llama(setup: Setup) -> Path:
    folder = setup.cache / "seeded" / "llama-1.5b"
    if not (folder / "model.safetensors").exists():
        subprocess.run([sys.executable, "-c", _SAVE, folder, MODELS["smollm2"], json.dumps(_SHAPE)], check=True)
    return folder


def compile_row(source: str | Path, recipe: str, setup: Setup) -> list[str]:
    file, began = setup.cache / "compiled.octavo", time.monotonic()
    command = [sys.executable, "-m", "octavo", "compile", source, "-o", file, "--recipe", recipe, "--json"]
    with subprocess.Popen([*map(str, command), "--threads", str(setup.threads)], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        report = json.loads(child.stdout.read())
        peak = 1024 * os.wait4(child.pid, 0)[2].ru_maxrss
    file.unlink()
    weights, minutes = report["float_bytes"] / 4, (time.monotonic() - began) / 60
    sizes = (f"{size / 1e9:.2f}" for size in (report["bytes"], peak, 1.5e9 + 3 * weights))
    return [Path(source).name, f"{weights / 1e9:.2f}", recipe, f"{report['sqnr']:.1f}", f"{minutes:.1f}", *sizes]


def main() -> None:
    setup = setup_from_arguments(__doc__)
    sources = MODELS["smollm2"], _llama(setup)
    table = [
        compile_row(source, recipe, setup) for recipe in filter(setup.wants, ("int8", "int4")) for source in sources
    ]
    print_markdown(
        ["model", "billion weights", "recipe", "dB", "minutes", "file, GB", "peak, GB", "1.5 GB + 3 B each"], table
    )


if __name__ == "__main__":
    main()
