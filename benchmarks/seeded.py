"""Models with seeded random weights, which take as long to run as trained ones."""

from __future__ import annotations

from pathlib import Path

from PIL import Image

_PHOTOGRAPHS = 8


def save_mobilenet(folder: Path, images: list[str]) -> None:
    """Its batch norms get real statistics, or activations would die away, and a bias, or rounding would snowball."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.ones_(module.bias)
    photographs = [Image.open(path).convert("RGB") for path in images[:: max(1, len(images) // _PHOTOGRAPHS)]]
    with torch.no_grad():
        model.train()(**processor(photographs, return_tensors="pt"))
    processor.save_pretrained(folder)
    model.eval().save_pretrained(folder)


def save_llama(folder: Path, _images: list[str]) -> None:
    """The shape of Llama 3.2 1B, with SmolLM2's tokenizer for the first of its 128,256 tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def save_deberta(folder: Path, _images: list[str]) -> None:
    """The body of DeBERTa-v3-small, with BERT's smaller vocabulary."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    config = transformers.DebertaV2Config(
        vocab_size=len(tokenizer),
        hidden_size=768,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        max_relative_positions=-1,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        type_vocab_size=0,
    )
    tokenizer.save_pretrained(folder)
    transformers.DebertaV2Model(config).save_pretrained(folder)
