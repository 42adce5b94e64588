"""SigLIP's tokenizer in the `tokenizers` library. transformers has it only in Python, over SentencePiece.

The tokenizer.json that some of its checkpoints have is not the same: that keeps slashes and angle brackets.
"""

from __future__ import annotations

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"
_FINAL_SIGMA = r"(?<=\p{Cased})Σ(?!\p{Cased})"  # which Python's `lower` knows, and the library's does not


def _replacing(pattern: str, replacement: str) -> normalizers.Normalizer:
    return normalizers.Replace(tokenizers.Regex(pattern), replacement)


def convert_siglip(tokenizer: Any) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    saved = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in saved.pieces]
    converted = tokenizers.Tokenizer(
        models.Unigram(pieces, saved.trainer_spec.unk_id, saved.trainer_spec.byte_fallback)
    )
    characters = saved.normalizer_spec.precompiled_charsmap
    converted.normalizer = normalizers.Sequence(
        [
            *([_replacing(_FINAL_SIGMA, "ς"), normalizers.Lowercase()] if tokenizer.do_lower_case else []),
            # A space, since a first word gets none before it once something has been taken from there.
            _replacing(rf"\A[{_ASCII_PUNCTUATION}\p{{Cc}}]+", " "),
            _replacing(f"[{_ASCII_PUNCTUATION}]", ""),
            *([normalizers.Precompiled(characters)] if characters else []),
            _replacing(r"[\s▁]+", " "),
            normalizers.Strip(left=False),
        ]
    )
    converted.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    converted.decoder = decoders.Metaspace()
    special = [token.content for token in tokenizer.added_tokens_decoder.values()]
    converted.add_special_tokens([tokenizers.AddedToken(one, rstrip=True, normalized=False) for one in special])
    end = tokenizer.eos_token
    converted.post_processor = processors.TemplateProcessing(
        single=["$A", end], pair=["$A", end, "$B", end], special_tokens=[(end, tokenizer.eos_token_id)]
    )
    return converted
