"""Small random transformers models with a real tokenizer, saved as users' folders are."""

import functools
import string

import sentence_transformers
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

import octavo

_WORDS = "the a of in is it was and to where who cat dog sat ran on mat lyon paris france river query passage good bad"
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *string.ascii_lowercase + string.digits + ".,?!:'é",
    *(f"##{letter}" for letter in string.ascii_lowercase + "é"),
    *(word for word in _WORDS.split() if len(word) > 1),
]
POSITIONS = 96
TEXTS = [
    "The cat sat on the mat.",
    "",
    "Where is Lyon? It is in France, on a river.",
    "dog",
    "It was bad, and it was good! " * 3,
    "Café au lait 北京 🙂",
    "the dog ran to paris and " * 40,
]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tokenizer(**options):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=POSITIONS, **options)


def model(head="Model", family="Bert", **overrides):
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 80}
    if family == "DistilBert":
        sizes = {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 80}
    # Weights larger than the default make attention sharp enough for a mistake in it to show.
    settings = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS, "initializer_range": 0.12}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**{**settings, **sizes, **overrides})
    built = getattr(transformers, family + head)(config).eval()
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return built


def save(built, folder, **tokenizer_options):
    built.save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    return str(folder)


def save_decoder(folder, head="Model", chat_template=None, **overrides):
    """A Llama whose tokenizer, like GPT-2's with no merges, has a token for each byte and an end token."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    options = {"pad_token": alphabet[-1], "model_max_length": POSITIONS, "chat_template": chat_template}
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **options).save_pretrained(folder)
    model(head, "Llama", vocab_size=len(alphabet), num_hidden_layers=1, **overrides).save_pretrained(folder)
    return str(folder)


def sentence_model(base, folder, *head, **options):
    pipeline = sentence_transformers.SentenceTransformer(
        modules=[modules.Transformer(base), *head], device="cpu", **options
    )
    pipeline.save(str(folder), create_model_card=False)
    return pipeline


_KINDS = {
    "base": ("Model", {}),
    "classifier": ("ForSequenceClassification", {"id2label": dict(enumerate(["bad", "fair", "good"]))}),
    "multi-label": ("ForSequenceClassification", {"num_labels": 4, "problem_type": "multi_label_classification"}),
    "reranker": ("ForSequenceClassification", {"num_labels": 1}),
    "tagger": ("ForTokenClassification", {"id2label": dict(enumerate(TAGS))}),
    "answerer": ("ForQuestionAnswering", {}),
    "masked": ("ForMaskedLM", {}),
}


class Folders:
    """Builds and compiles each kind of model once for all tests."""

    def __init__(self, root):
        self.root = root
        self.folder = functools.cache(self._folder)
        self.compiled_file = functools.cache(self._compiled_file)

    def _folder(self, kind):
        if kind == "embedder":
            sentence_model(
                self.folder("base"),
                self.root / kind,
                modules.Pooling(48),
                modules.Normalize(),
                prompts={"query": "query: "},
            )
            return str(self.root / kind)
        head, overrides = _KINDS[kind]
        return save(model(head, **overrides), self.root / kind)

    def _compiled_file(self, kind, recipe="int8"):
        path = self.root / f"{kind}-{recipe}.octavo"
        octavo.compile(self.folder(kind), recipe=recipe).save(path)
        return path

    def compiled(self, kind, recipe="float"):
        return octavo.load(self.compiled_file(kind, recipe))


def zero_blocks(built, sparsity=0.8, dense=()):
    """Zeroes random 4x1 blocks of the encoder's linear layers, but for those whose path ends as one in `dense` does."""
    for path, layer in built.named_modules():
        if isinstance(layer, torch.nn.Linear) and "layer." in path and not path.endswith(tuple(dense)):
            kept = torch.rand(len(layer.weight) // 4, layer.in_features) >= sparsity
            layer.weight.data *= kept.repeat_interleave(4, 0) * 2
    return built


def without_heads_and_neurons(**sizes):
    """Each layer loses other units, some by the weights that read them and some by those that write them."""
    built = model("ForSequenceClassification", **sizes)
    first, second = built.bert.encoder.layer
    head, neurons = built.config.hidden_size // 3, built.config.intermediate_size
    first.attention.output.dense.weight.data[:, head : 2 * head] = 0
    second.attention.self.value.weight.data[: 2 * head] = second.attention.self.value.bias.data[: 2 * head] = 0
    first.output.dense.weight.data[:, ::2] = 0
    second.intermediate.dense.weight.data[neurons // 2 :] = 0
    return built


def vision_model(family, head, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = getattr(transformers, f"{family}Config")(
        image_size=32, patch_size=8, initializer_range=0.1, **sizes, **settings
    )
    return getattr(transformers, family + head)(config).eval()


def processor():
    return transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
