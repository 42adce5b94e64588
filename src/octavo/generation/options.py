"""The options of `generate`: the caller's, over the model's own, over transformers' defaults."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from octavo.errors import OctavoError, unknown

Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Token = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Number = Annotated[float, Meta(ge=-1e30, le=1e30)]
Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]

USUAL_NEW_TOKENS = 20
MOST_BEAMS, MOST_TOP_LOGPROBS = 64, 20

# transformers' settings that Octavo lacks, each with the value at which it does nothing.
_LACKING_FOR_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_LACKING = {
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "watermarking_config", "max_time"), None),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers"), None),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha", "token_healing", "remove_invalid_values"), 0),
}
_HARMLESS = ("pad_token_id", "use_cache")  # which calls to transformers often have


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The checked options of one call. docs/reference/generation.md describes each."""

    max_new_tokens: Positive | None = None
    max_length: Positive | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Factor = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    num_beams: Annotated[int, Meta(ge=1, le=MOST_BEAMS)] = 1
    length_penalty: Annotated[float, Meta(ge=-8, le=8)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    bos_token_id: Token | None = None
    eos_token_id: Token | tuple[Token, ...] = ()
    decoder_start_token_id: Token | None = None
    forced_bos_token_id: Token | None = None
    forced_eos_token_id: Token | tuple[Token, ...] = ()
    bad_words_ids: tuple[Annotated[tuple[Token, ...], Meta(min_length=1)], ...] = ()
    suppress_tokens: tuple[Token, ...] = ()
    begin_suppress_tokens: tuple[Token, ...] = ()

    seed: int | None = None
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=64)] = ()
    json_schema: dict[str, Any] | None = None
    speculate: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MOST_TOP_LOGPROBS)] = 0
    logit_bias: dict[Token, Annotated[float, Meta(le=1e30)]] = {}
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    tools: tuple[dict[str, Any], ...] = ()
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature >= 1e-6

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return _as_tuple(self.eos_token_id)

    @property
    def forced_ends(self) -> tuple[int, ...]:
        return _as_tuple(self.forced_eos_token_id)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop


def _as_tuple(tokens: int | tuple[int, ...]) -> tuple[int, ...]:
    return (tokens,) if isinstance(tokens, int) else tokens


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}
# The names in a generation_config.json that can change its tokens.
SETTINGS = frozenset((*_TYPES, *_LACKING, *_LACKING_FOR_SAMPLING, "stop_strings"))


def read_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> Options:
    """Checks the given options, and fills in the rest. A given value of None means the model's own."""
    if strays := given.keys() - SETTINGS - set(_HARMLESS):
        raise unknown("option", min(strays), _TYPES)
    asked = {name: value for name, value in given.items() if value is not None}
    inherited = {
        name: value for name, value in defaults.items() if name != "max_new_tokens" or "max_length" not in asked
    }
    values = {_own_name(name): value for layer in (inherited, asked) for name, value in layer.items()}
    own = set(map(_own_name, asked))
    options = Options(**{name: _checked(name, value, name in own) for name, value in values.items() if name in _TYPES})
    for name, neutral in (_LACKING | (_LACKING_FOR_SAMPLING if options.samples else {})).items():
        if values.get(name, neutral) not in (neutral, [], False):
            advice = (
                "" if name in asked else f" The model's settings have it. To do without, give {name}={neutral or 0}."
            )
            raise OctavoError(f"Octavo lacks the generation setting {name}.{advice}")
    if options.num_beams > 1 and (options.samples or options.json_schema is not None):
        raise OctavoError("beam search cannot sample or follow a schema. Give num_beams=1, or do_sample=False.")
    unused = [name for name in ("temperature", "top_k", "top_p", "min_p") if asked.get(name)]
    if unused and not options.do_sample and "do_sample" not in asked:
        warnings.warn(f"{unused[0]} has no effect without do_sample=True", stacklevel=4)
    named = [
        *options.forced_ends,
        *options.logit_bias,
        *(token for word in options.bad_words_ids for token in word),
        *filter(None, (options.forced_bos_token_id, options.decoder_start_token_id)),
    ]
    if max(named, default=0) >= vocabulary:
        raise OctavoError(f"the options name the token {max(named)}, which is outside the vocabulary of {vocabulary}")
    return options


def _own_name(name: str) -> str:
    return "stop" if name == "stop_strings" else name


def _checked(name: str, value: Any, is_given: bool) -> Any:
    if hasattr(value, "model_json_schema") and name == "json_schema":  # a class of Pydantic's
        value = value.model_json_schema()
    try:
        plain = msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
        return msgspec.convert(
            plain, _TYPES[name], str_keys=name == "logit_bias" and isinstance(next(iter(plain), 0), str)
        )
    except (msgspec.ValidationError, AttributeError, TypeError, UnicodeError, RecursionError) as error:
        subject = f"the option {name}" if is_given else f"{name} in the model's settings, which an option overrides,"
        raise OctavoError(f"{subject} has a wrong value ({str(error)[:200]})") from None
