"""Compiles small random models of transformers' architectures, and prints docs/reference/models.md's tables.

python -m benchmarks.sweep [MODEL_TYPE ...]
"""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

import octavo
from benchmarks.same_bits import same_bits
from octavo.compiler.pipeline import Source
from octavo.errors import first_line
from octavo.graph.ir import Array
from octavo.interop.imported import SourceOptions
from octavo.interop.sources import import_source
from octavo.model import entry_of
from octavo.support.noise import SignalAndNoise

FAMILIES = {
    "Text encoders": (
        "albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm "
        "eurobert flaubert longformer megatron-bert mobilebert modernbert mpnet mt5 nomic_bert rembert roberta "
        "roformer squeezebert t5 umt5 xlm-roberta"
    ),
    "Decoders": (
        "biogpt bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gptj "
        "granite llama mistral mixtral mpt olmo olmo2 opt phi phi3 qwen2 qwen3 smollm3 stablelm starcoder2 xglm"
    ),
    "Vision": (
        "beit clip_vision_model convnext convnextv2 deit dinov2 efficientnet levit mobilenet_v1 mobilenet_v2 "
        "mobilevit poolformer regnet resnet segformer siglip_vision_model swin vit"
    ),
    "Audio": "audio-spectrogram-transformer hubert wav2vec2 wavlm whisper",
}
_COLUMNS = ("Type", "Compiles", "Matches", "Native", "Skips padding", "Same bits", "Attention", "Why not")
_WIDTH, _PIXELS, _MEL_BINS, _FRAMES = 64, 64, 16, 80
_LEAST_DECIBELS = 80
_DETAILS = re.compile(r"^Octavo | \(.*|, used in .*|\. .*")

# Each is set where a configuration has it as a number.
_SMALL = {
    name: size
    for names, size in {
        "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim embedding_size": _WIDTH,
        "input_embedding_size output_embedding_size pooler_hidden_size": _WIDTH,
        "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size": 96,
        "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 2,
        "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
        "head_dim d_kv patch_size": 16,
        "num_key_value_heads num_local_experts": 2,
        "rotary_dim sliding_window local_attention window_size": 8,
        "vocab_size": 100,
        "image_size": _PIXELS,
        "num_mel_bins": _MEL_BINS,
    }.items()
    for name in names.split()
}
_STAGES = {"hidden_sizes": [16, 32, 32, 64], "depths": [1, 1, 1, 1]}
_WAVES = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
_SETTINGS: dict[str, dict[str, Any]] = {
    "audio-spectrogram-transformer": {"max_length": _FRAMES},
    "big_bird": {"attention_type": "original_full"},
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "esm": {"vocab_size": 100, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "levit": {"depths": [1, 1, 1]},
    "longformer": {"attention_window": 8},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"patch_size": 2, "hidden_sizes": [16, 16, 16]},
    "regnet": _STAGES | {"groups_width": 8},
    "swin": {"patch_size": 4, "window_size": 4, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4]},
    "whisper": {"max_source_positions": _FRAMES // 2},
    **dict.fromkeys(("convnext", "convnextv2"), _STAGES | {"patch_size": 4}),
    **dict.fromkeys(("poolformer", "resnet"), _STAGES),
    **dict.fromkeys(("hubert", "wav2vec2", "wavlm"), _WAVES),
    "segformer": {"hidden_sizes": [16, 32, 40, 64], "depths": [1, 1, 1, 1]},
}


@dataclass
class Result:
    compiles: bool = False
    matches: bool = False
    native: bool = False
    skips_padding: bool | None = None
    same_bits: str = ""
    attention: str = ""
    reasons: list[str] = field(default_factory=list)

    def row(self, name: str) -> str:
        flags = [self.compiles, *([self.matches, self.native, self.skips_padding] if self.compiles else [None] * 3)]
        cells = [name, *({True: "yes", False: "**no**", None: ""}[flag] for flag in flags)]
        cells += [self.same_bits, self.attention]
        return f"| {' | '.join(cells)} | {'; '.join(self.reasons)} |"


def _small_config(model_type: str, settings: dict[str, Any]) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    small = {name: size for name, size in _SMALL.items() if isinstance(defaults.get(name), int)}
    tokens = {
        name: 1 for name, token in defaults.items() if name.endswith("token_id") and np.any(token and np.max(token) > 4)
    }
    return config_class(**small | tokens | _SETTINGS.get(model_type, {}) | settings)


def small_model(model_type: str, **settings: Any) -> Any:
    """The encoder alone of an encoder-decoder, and any other model without a head."""
    config = _small_config(model_type, settings)
    config.use_cache = False
    torch.manual_seed(0)
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        model = transformers.AutoModelForTextEncoding.from_config(config)
    else:
        model = transformers.AutoModel.from_config(config)
        model = model.get_encoder() if config.is_encoder_decoder else model
    return _with_telling_weights(model)


def small_generator(model_type: str, **settings: Any) -> Any:
    """A decoder or a whole encoder-decoder, with its language model's head."""
    config = _small_config(model_type, settings)
    torch.manual_seed(0)
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return _with_telling_weights(loader.from_config(config))


def _with_telling_weights(model: Any) -> Any:
    with torch.no_grad():
        # The library's own small weights would hide a mistake in attention, and let a deep network's signal die out.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | transformers.Conv1D):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
            elif isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.fill_(1)
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _inputs(model: Any) -> Iterator[dict[str, Array]]:
    """The example first, and then other sizes. Text is padded on the right."""
    random, name = np.random.default_rng(0), model.main_input_name
    if name == "input_ids":
        for lengths in ([7, 7], [1], [40, 3, 17]):
            mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
            yield {name: random.integers(5, 90, mask.shape), "attention_mask": mask}
        return
    shape = {"pixel_values": (3, _PIXELS, _PIXELS), "input_features": (_MEL_BINS, _FRAMES)}.get(name)
    shape = shape or ((_FRAMES, _MEL_BINS) if hasattr(model.config, "num_mel_bins") else (4000,))
    for batch in (2, 1, 3):
        yield {name: random.standard_normal((batch, *shape), np.float32)}


def _decibels(source: Any, model: octavo.Model, inputs: dict[str, Array]) -> float:
    with torch.no_grad():
        expected = source(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0].numpy()
    real = inputs["attention_mask"] == 1 if "attention_mask" in inputs else ...
    error = next(iter(model.run(inputs).values()))[real] - expected[real]
    return SignalAndNoise(*(float(np.square(x, dtype=np.float64).sum()) for x in (expected[real], error))).decibels


def _attention(model: octavo.Model) -> str:
    nodes = list(model.graph.nodes_of("attention"))
    features = {
        "causal": any(node.attrs["causal"] for node in nodes),
        "window": any(node.attrs["window"] is not None for node in nodes),
        "grouped": any(node.attrs["key_heads"] < node.attrs["heads"] for node in nodes),
        "distance table": any(node.optional("distance_bias") for node in nodes),
        "position tables": any(node.optional("position_rows") for node in nodes),
        "soft cap": any(node.attrs["soft_cap"] for node in nodes),
        "whole bias": any(node.optional("bias") for node in nodes),
        "spelled out": any(model.graph.nodes_of("softmax")),
    }
    found = ", ".join(name for name, present in features.items() if present)
    return "plain" if nodes and not found else found


def _compiled(source: Source, recipe: str, calibration: list[dict[str, Array]] | None = None) -> octavo.Model:
    chosen = octavo.Recipe(recipe)
    return source.model(source.quantized(chosen, source.samples(calibration), 1).graph, chosen, 1)


def try_model(source: Any) -> Result:
    example, *others = _inputs(source)
    is_text = "input_ids" in example
    try:
        captured = Source.of(import_source(source, example, SourceOptions()))
        model = _compiled(captured, "float")
        worst = min(_decibels(source, model, inputs) for inputs in others)
        # Attention is int8 only with data. Without data, the convolutions of images and sound have dynamic scales.
        in_int8 = [_compiled(captured, "int8", data).graph for data in ([others] if is_text else [others, None])]
    except octavo.OctavoError as error:
        return Result(reasons=[_DETAILS.sub("", first_line(error))])
    plan = entry_of(model).plan.lowered
    in_numpy = sorted({step.kind for step in plan.steps if not step.native})
    result = Result(True, worst >= _LEAST_DECIBELS, not in_numpy, attention=_attention(model))
    if not result.matches:
        result.reasons.append(f"only {worst:.0f} dB")
    result.reasons += [f"{kind} runs in NumPy" for kind in in_numpy]
    result.same_bits = same_bits(source, in_int8, others[-1])
    if is_text:
        result.skips_padding = plan.packing.skips_padding
        result.reasons += plan.packing.reasons[:1]
    return result


def library_tokens(source: Any, prompt: list[int], **options: Any) -> list[int]:
    """The new tokens of transformers' own `generate`."""
    ids = torch.tensor([prompt])
    whole = source.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return whole[1 if source.config.is_encoder_decoder else len(prompt) :]


def generates(source: Any) -> str:
    """Empty if greedy and beam search give transformers' tokens, and otherwise why not."""
    prompts = [np.random.default_rng(0).integers(5, 90, length).tolist() for length in (1, 7, 40)]
    try:
        model = _compiled(Source.of(import_source(source, None, SourceOptions())), "float")
        for beams in (1, 3):
            # Without the penalty, many of these models would only repeat a token.
            options = {"max_new_tokens": 14, "num_beams": beams, "repetition_penalty": 3.0}
            found = [result["token_ids"] for result in model.generate(prompts, **options)]
            if found != [library_tokens(source, prompt, **options) for prompt in prompts]:
                return f"other tokens with {beams} beams"
    except octavo.OctavoError as error:
        return first_line(error)
    return ""


def main(chosen: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for family, listed in FAMILIES.items():
        if names := [name for name in listed.split() if name in chosen or not chosen]:
            print(f"\n### {family}\n\n| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
            for name in names:
                result = try_model(small_model(name))
                if family == "Decoders" and result.compiles and (why := generates(small_generator(name))):
                    result.reasons.append(f"does not generate: {why}")
                print(result.row(name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
