"""OpenAI's routes that generate, with the real client."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pydantic
import pytest
import tiny_generators as tiny
from hypothesis import given
from hypothesis import strategies as st
from servers import serving

from octavo.server.completion_choices import ChatWriter

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
NAME = "llama-int8"
SAMPLED = {"temperature": 0.8, "seed": 5}


class Place(pydantic.BaseModel):
    is_capital: bool


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Trip), {"type": "function", "function": {"name": "time"}}]


@pytest.fixture(scope="module")
def model(generators):
    return generators.model("llama", "int8")


@pytest.fixture(scope="module")
def server(generators, embedder_file):
    files = generators.file("llama", "int8"), generators.file("t5"), embedder_file
    with serving(*files, "--max-cache-bytes", 170_000) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def test_a_chat_is_answered_as_generate_does(client, model):
    asked = {"model": NAME, "messages": tiny.CHAT, "max_completion_tokens": 15, "logprobs": True, "top_logprobs": 2}
    answer = client.chat.completions.create(n=2, **asked, **SAMPLED)
    for index, choice in enumerate(answer.choices):
        options = {"max_new_tokens": 15, "logprobs": True, "do_sample": True, "temperature": 0.8, "seed": 5 + index}
        (expected,) = model.generate([tiny.CHAT], **options)
        entries = choice.logprobs.content
        assert (choice.index, choice.message.role, choice.message.content) == (index, "assistant", expected["text"])
        assert [entry.logprob for entry in entries] == expected["logprobs"] and len(entries[0].top_logprobs) == 2
        spelled = b"".join(bytes(entry.bytes) for entry in entries if entry.token not in ("<start>", "<end>"))
        assert spelled.decode(errors="replace") == expected["text"]
    prompt = tiny.tokenizer().apply_chat_template(tiny.CHAT, add_generation_prompt=True)["input_ids"]
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in answer.choices)

    with client.chat.completions.stream(n=2, stream_options={"include_usage": True}, **asked, **SAMPLED) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(streamed.choices, answer.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert ours.logprobs.content == theirs.logprobs.content
    assert streamed.usage.total_tokens == answer.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16


def test_completions_take_texts_and_ids(client, model, generators):
    expected = model.generate(["x", [5, 6]], max_new_tokens=16, logprobs=True)
    answer = client.completions.create(model=NAME, prompt=["x", [5, 6]], logprobs=1)
    assert [(one.text, one.logprobs.token_logprobs) for one in answer.choices] == [
        (one["text"], one["logprobs"]) for one in expected
    ]
    chunks = client.completions.create(model=NAME, prompt="x", echo=True, stream=True, temperature=0)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "x" + expected[0]["text"]
    answer = client.completions.create(
        model="t5-float", prompt="x y", stop="", extra_body={"num_beams": 2, "max_new_tokens": 9}
    )
    assert answer.choices[0].text == generators.model("t5").generate(["x y"], max_new_tokens=9, num_beams=2)[0]["text"]
    letter = model.tokenizer.token_to_id("q")
    answer = client.completions.create(
        model=NAME, prompt="x", logit_bias={letter: 100}, frequency_penalty=40, max_tokens=9
    )
    assert answer.choices[0].text.count("q") == 3


def test_response_formats_and_forced_tools(client):
    asked = {"model": NAME, "messages": tiny.CHAT[1:], **SAMPLED}
    assert isinstance(client.chat.completions.parse(response_format=Trip, **asked).choices[0].message.parsed, Trip)
    answer = client.chat.completions.create(response_format={"type": "json_object"}, max_tokens=3, **asked)
    assert answer.choices[0].message.content.startswith("{")

    tools = [
        {
            "type": "function",
            "function": {
                "name": "Trip",
                "parameters": {
                    "$defs": {"n": {"enum": [7]}},
                    "type": "object",
                    "properties": {"days": {"$ref": "#/$defs/n"}},
                    "required": ["days"],
                    "additionalProperties": False,
                },
            },
        }
    ]
    (choice,) = client.chat.completions.create(tools=tools, tool_choice="required", **asked).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("Trip", {"days": 7})
    with client.chat.completions.stream(tools=TOOLS[1:], tool_choice=TOOLS[1], **asked) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("time", "{}")

    # This model's template knows no tools, so the call and its result must reach it as text.
    turns = [*asked["messages"], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    plain = [asked["messages"][0], {"role": "assistant", "content": ""}, {"role": "user", "content": "sunny"}]
    with_call, without = (
        client.chat.completions.create(model=NAME, messages=one, max_tokens=1) for one in (turns, plain)
    )
    assert with_call.usage.prompt_tokens > without.usage.prompt_tokens + 50


CALL = '{"name": "time", "arguments": {"zone": "世界"}}'


@given(
    st.sampled_from(
        [
            (f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me look.", 2),
            (f"<tool_call>{CALL}", "", 1),
            (CALL.replace("arguments", "parameters"), "", 1),
            (f" [{CALL}, {CALL}]", "", 2),
            *(
                (text, text, 0)
                for text in ("a <tool b ", '{"name": "other", "arguments": {}}', "<tool_call>{", "[1] x")
            ),
        ]
    ),
    st.integers(1, 9),
)
def test_calls_that_a_model_makes_by_itself_are_found_however_its_text_is_cut(case, step):
    text, content, count = case
    search = SimpleNamespace(pieces=[], choices=[], is_done=False, finish_reason="stop")
    writer, deltas = ChatWriter(0, search, None, ["time"]), []
    for first in range(0, len(text), step):
        search.pieces.append(text[first : first + step])
        search.is_done = first + step >= len(text)
        deltas.append((last := writer.chunk())["delta"])
    assert "".join(delta["content"] or "" for delta in deltas) == content
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert calls == [{"name": "time", "arguments": '{"zone": "世界"}'}] * count
    assert last["finish_reason"] == ("tool_calls" if count else "stop")


def test_under_load_with_a_full_cache_and_clients_that_leave(client, server, model):
    prompts = [f"{tiny.TEXTS[number % 4]} {number % 10}" for number in range(36)]
    expected = model.generate(prompts, max_new_tokens=60, logprobs=True, do_sample=True, **SAMPLED)

    def ask(number):
        asked = {"model": NAME, "prompt": prompts[number], "max_tokens": 60, "logprobs": 0, **SAMPLED}
        if number % 3 == 0:
            with client.completions.create(stream=True, **asked | {"max_tokens": 300, "n": 4}) as left:
                next(left)
        if number % 2:
            parts = client.completions.create(**asked).choices
        else:
            parts = [chunk.choices[0] for chunk in client.completions.create(stream=True, **asked)]
        return "".join(part.text for part in parts), [one for part in parts for one in part.logprobs.token_logprobs]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(36))) == [(result["text"], result["logprobs"]) for result in expected]
    server.wait_for("octavo_kv_cache_bytes", lambda held: held == 0)


def test_a_client_that_leaves_stops_its_work(client, server):
    server.wait_for("octavo_open_requests", lambda count: count == 0)
    before, endless = server.metric("octavo_generated_tokens_total"), {str(tiny.END): -100}
    asked = {"model": NAME, "prompt": ["x"] * 16, "n": 100, "max_tokens": 500, "logit_bias": endless}
    with client.completions.create(stream=True, **asked) as left:
        next(left)
        assert server.metric("octavo_kv_cache_bytes")
    for gauge in ("octavo_open_requests", "octavo_kv_cache_bytes", "octavo_queued_items"):
        server.wait_for(gauge, lambda held: held == 0)
    assert 0 < server.metric("octavo_generated_tokens_total") - before < 1600 * 500 / 4


@pytest.mark.parametrize(
    ("fields", "cause", "code"),
    [
        ({"messages": [{"role": "user", "content": "long " * 9999}]}, "takes at most", "context_length_exceeded"),
        ({"max_tokens": 400, "num_beams": 8}, "bytes of KV cache", "context_length_exceeded"),
        ({"max_tokens": 400, "n": 128, "top_logprobs": 20}, "too large", None),
        ({"model": "embedder-int8"}, "does not do generation", None),
        ({"messages": []}, "messages has the wrong", None),
        ({"temperature": -1}, "temperature", None),
        ({"typical_p": 0.5, "temperature": 1}, "lacks the generation setting typical_p", None),
        ({"functions": [{}]}, "lacks the field functions", None),
        ({"tool_choice": "required"}, "no tools", None),
        ({"tools": [{"type": "custom"}]}, "a tool must be", None),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "cannot be followed",
            None,
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "each tool call needs", None),
    ],
)
def test_refusals(server, fields, cause, code):
    for stream in (False, True):
        reply = server.post(
            "/v1/chat/completions", json={"model": NAME, "messages": tiny.CHAT, "stream": stream} | fields
        )
        assert reply.status_code == 400, reply.text
        assert cause in reply.json()["error"]["message"] and reply.json()["error"]["code"] == code


def test_the_other_routes_still_serve_these_models(server, model):
    assert server.post("/run", json={"model": NAME, "inputs": ["x y"]}).json() == model.predict(["x y"])
    assert [one["generates"] for one in server.get("/info").json()["models"]] == [True, True, False]
    assert "/v1/chat/completions" in server.get("/openapi.json").json()["paths"]
