"""Small random models that generate, with a tokenizer that has a token for each byte."""

import functools

import tokenizers
import torch
import transformers

import octavo
from benchmarks import sweep

TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
POSITIONS, END = 512, 1
TEXTS = ["Once upon a time", "x", "ab " * 30, "The Rhône and the Saône meet in Lyon. 世界 🌍 " * 3]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
_SEQ2SEQ = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": END, "forced_eos_token_id": None}


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("a", "b"), ("Ġ", "ab"), ("t", "h"), ("th", "e"), ('"', ":")]
    words = ["<start>", "<end>", *alphabet, *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"bos_token": "<start>", "pad_token": "<start>", "eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def source(kind):
    sizes = {"vocab_size": len(tokenizer()), "max_position_embeddings": POSITIONS, "bos_token_id": 0}
    if kind == "llama":
        return sweep.small_generator("llama", eos_token_id=END, **sizes)
    model = sweep.small_generator(kind, **sizes, **_SEQ2SEQ)
    with torch.no_grad():  # or a head that is tied to the table would only repeat each token
        model.get_input_embeddings().weight.normal_(0, 0.2)
    return model


class Folders:
    """Each is made once."""

    def __init__(self, root):
        self._root = root
        self.source, self.folder, self.file = map(functools.cache, (source, self._folder, self._file))

    def _folder(self, kind):
        self.source(kind).save_pretrained(self._root / kind)
        tokenizer().save_pretrained(self._root / kind)
        return self._root / kind

    def _file(self, kind="llama", recipe="float"):
        path = self._root / f"{kind}-{recipe}.octavo"
        octavo.compile(self.folder(kind), recipe=recipe).save(path)
        return path

    def model(self, kind="llama", recipe="float", threads=None):
        """With a KV cache of its own."""
        return octavo.load(self.file(kind, recipe), threads)
