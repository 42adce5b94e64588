"""Small random models for sparse, multi-vector and image search, as their own libraries save them."""

import functools
import json
import string

import numpy as np
import PIL.Image
import safetensors.torch
import sentencepiece
import tiny
import tokenizers
import torch
import transformers
from sentence_transformers import MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding, SpladePooling

import octavo
from octavo.data.samples import sample_text

TEXTS = [text for text in tiny.TEXTS if text]
IMAGES = [
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))
    for seed, size in enumerate([(40, 50), (64, 33), (20, 20)])
]
LABELS = ["a cat", "dog", "paris, france"]
_MARKERS = ["[unused0]", "[unused1]"]
_TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


def _encoder(folder, head="Model", extra_tokens=()):
    tokens = [*tiny.VOCABULARY, *extra_tokens]
    built = tiny.model(head, num_hidden_layers=1, vocab_size=len(tokens))
    if head == "ForMaskedLM":
        built.cls.predictions.bias.data -= 1.2  # so that most words get no weight
    built.save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=tiny.POSITIONS).save_pretrained(folder)
    return str(folder)


def _save(kind, folder, *modules, **options):
    kind(modules=list(modules), device="cpu", **options).save(str(folder), create_model_card=False)


def _masked(folder):
    return Transformer(_encoder(folder.with_name(f"{folder.name}-base"), "ForMaskedLM"), transformer_task="fill-mask")


def _plain(folder, extra_tokens=(), **options):
    return Transformer(_encoder(folder.with_name(f"{folder.name}-base"), extra_tokens=extra_tokens), **options)


def _projection(**options):
    return Dense(48, 16, bias=False, activation_function=torch.nn.Identity(), **options)


def masked(folder):
    _encoder(folder, "ForMaskedLM")


def splade_sum(folder):
    pooling = SpladePooling("sum", "log1p_relu")
    _save(SparseEncoder, folder, _masked(folder), pooling, prompts={"query": "query: "}, max_active_dims=20)


def inference_free(folder):
    documents = [_masked(folder), SpladePooling("max")]
    queries = [SparseStaticEmbedding(tiny.tokenizer(), torch.rand(len(tiny.VOCABULARY)) * 3)]
    _save(SparseEncoder, folder, Router.for_query_document(queries, documents))


def two_routes(folder):
    """The encoder is shared, and each route has its own last layer."""
    first = _plain(folder)
    router = Router({"query": [Dense(48, 16)], "document": [Dense(48, 16)]}, default_route="document")
    _save(SentenceTransformer, folder, first, Pooling(48), router, Normalize(), prompts={"query": "query: "})


def colbert(folder):
    """In sentence-transformers' layout, with queries that are expanded to at least a length."""
    first = _plain(folder, query_expansion={"strategy": "min", "length": 12, "attend": True}, document_length=30)
    after = MultiVectorMask(skiplist_words=[".", "the", "not one token"]), Normalize("token_embeddings")
    prompts = {"query": "query: ", "document": "passage: "}
    _save(MultiVectorEncoder, folder, first, _projection(module_input_name="token_embeddings"), *after, prompts=prompts)


def pylate(folder):
    first = _plain(folder, ["[Q] ", "[D] "])
    first.tokenizer.add_tokens(["[Q] ", "[D] "])
    _save(SentenceTransformer, folder, first, _projection())
    listing = json.loads((folder / "modules.json").read_text())
    listing[1]["type"] = "pylate.models.Dense.Dense"
    files = {
        "modules.json": listing,
        "sentence_bert_config.json": {"max_seq_length": 39, "do_lower_case": False},
        "1_Dense/config.json": {
            "in_features": 48,
            "out_features": 16,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
        "config_sentence_transformers.json": {
            **{
                "model_type": "ColBERT",
                "similarity_fn_name": "MaxSim",
                "query_prefix": "[Q] ",
                "document_prefix": "[D] ",
            },
            **{"query_length": 16, "document_length": 40, "attend_to_expansion_tokens": False},
            "skiplist_words": list(string.punctuation),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def original_colbert(folder):
    _encoder(folder, extra_tokens=_MARKERS)
    weights = {f"bert.{name}": x for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(weights | {"linear.weight": torch.randn(16, 48)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["HF_ColBERT"]}))
    settings = {"query_maxlen": 14, "doc_maxlen": 25, "mask_punctuation": True, "similarity": "cosine", "lr": 1e-5}
    (folder / "artifact.metadata").write_text(json.dumps(settings))


def clip(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        {token: index for index, token in enumerate(tokens)}, [], model_max_length=77
    )
    ids = {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    vision = {**_TOWER, "image_size": 32, "patch_size": 8}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=_TOWER | ids, vision_config=vision, projection_dim=24)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder)


def clip_with_modules(folder):
    clip(base := folder.with_name(f"{folder.name}-base"))
    _save(SentenceTransformer, folder, Transformer(str(base)), Dense(24, 8), Normalize())


def siglip(folder):
    folder.mkdir()
    sentences = (sentence.lower() for passage in sample_text.FOR_STATISTICS for sentence in passage.sentences)
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with (folder / "spiece.model").open("wb") as file:
        options = {"vocab_size": 200, "minloglevel": 2, "num_threads": 1, **ids}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])
    text = _TOWER | {"vocab_size": 200, "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=text, vision_config={**_TOWER, "image_size": 32, "patch_size": 8})
    model = transformers.SiglipModel(config)
    model.logit_scale.data.fill_(2), model.logit_bias.data.fill_(-1)
    model.save_pretrained(folder)
    images = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder)


def nli(folder):
    labels = ["contradiction", "neutral", "entailment"]
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: place for place, label in enumerate(labels)}}
    tiny.save(tiny.model("ForSequenceClassification", num_hidden_layers=1, **names), folder)


class Folders:
    """Builds and compiles each of the kinds above once for all tests."""

    def __init__(self, root):
        self.root = root
        self.folder, self.file = functools.cache(self._folder), functools.cache(self._file)

    def _folder(self, kind):
        torch.manual_seed(0)
        globals()[kind](self.root / kind)
        return str(self.root / kind)

    def _file(self, kind, recipe="float", task=None):
        path = self.root / f"{kind}-{recipe}{'-' + task if task else ''}.octavo"
        octavo.compile(self.folder(kind), recipe=recipe, task=task).save(path)
        return path

    def model(self, kind, recipe="float", task=None):
        return octavo.load(self.file(kind, recipe, task))
