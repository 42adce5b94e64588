"""The routes, through the clients that people already have. Every result has the bits of `predict`."""

import numpy as np
import openai
import pytest
import tiny
from checks import assert_same_bits
from huggingface_hub import InferenceClient
from servers import serving

import octavo

KINDS = ("embedder", "reranker", "classifier", "answerer", "tagger", "masked")
TEXTS = [text for text in tiny.TEXTS if text]


@pytest.fixture(scope="module")
def models(folders):
    return {kind: octavo.load(folders.compiled_file(kind, "float")) for kind in KINDS}


@pytest.fixture(scope="module")
def server(folders):
    with serving(*(folders.compiled_file(kind, "float") for kind in KINDS)) as running:
        yield running


def post(server, path, **body):
    return server.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_the_openai_client(server, models, options):
    client, model = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused"), models["embedder"]
    response = client.embeddings.create(model="text-embedding-3-small", input=TEXTS, **options)
    expected = model.predict(TEXTS, dimensions=options.get("dimensions"))
    assert [entry.embedding for entry in response.data] == [vector.tolist() for vector in expected]
    assert [entry.index for entry in response.data] == list(range(len(TEXTS))) and response.model == "embedder-float"
    assert response.usage.prompt_tokens == sum(min(len(model.tokenizer.encode(text)), tiny.POSITIONS) for text in TEXTS)


def test_the_openai_client_sends_2048_items_and_understands_errors(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    assert len(client.embeddings.create(model="any", input=["a"] * 2048).data) == 2048
    assert [model.id for model in client.models.list()] == [f"{kind}-float" for kind in KINDS]
    for body, error, message in [
        ({"input": [[1, 2]]}, openai.BadRequestError, "check_embedding_ctx_length"),
        ({"input": ["a", ""]}, openai.BadRequestError, "item 1 is empty"),
        ({"input": "a", "dimensions": 49}, openai.BadRequestError, "have 48"),
        ({"input": "a", "model": "reranker-float"}, openai.BadRequestError, "does not do embedding"),
        ({"input": ["a"] * 2049}, openai.UnprocessableEntityError, "limit of 2,048"),
    ]:
        with pytest.raises(error, match=message) as caught:
            client.embeddings.create(**{"model": "any", **body})
        assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("path", ["", "/embed", "/models/embedder-float"])
def test_the_hugging_face_client_embeds(server, models, path):
    client, model = InferenceClient(server.url + path, token="unused"), models["embedder"]
    assert_same_bits(client.feature_extraction(TEXTS), model.predict(TEXTS))
    assert_same_bits(
        client.feature_extraction(TEXTS[-1], normalize=False, prompt_name="query", truncation_direction="left"),
        model.predict(TEXTS[-1:], normalize=False, prompt_name="query", truncation_side="left"),
    )


def test_the_hugging_face_client_does_the_other_tasks(server, models):
    def client(kind=None):
        return InferenceClient(f"{server.url}/models/{kind}-float" if kind else server.url, token="unused")

    def assert_agree(found, expected):
        assert [{key: own[key] for key in other} for own, other in zip(found, expected, strict=True)] == expected

    text = "a cat in lyon"
    assert_agree(
        client().text_classification(text, top_k=2, function_to_apply="softmax"),
        models["classifier"].predict([text], top_k=2)[0],
    )
    assert_agree(client("classifier").text_classification(text), models["classifier"].predict([text], top_k=None)[0])
    assert_agree([client().question_answering("who?", text, top_k=1)], models["answerer"].predict([("who?", text)]))
    assert_agree(client("tagger").token_classification(text), models["tagger"].predict([text])[0])
    assert_agree(client("masked").fill_mask("a [MASK]", top_k=2), models["masked"].predict(["a [MASK]"], top_k=2)[0])
    vectors = np.array(models["embedder"].predict([text, *TEXTS]))
    assert client().sentence_similarity(text, TEXTS) == pytest.approx(vectors[1:] @ vectors[0], abs=1e-6)


def test_embed_takes_token_ids(server, models):
    model = models["embedder"]
    ids = [model.tokenizer.encode(text).ids for text in TEXTS]
    assert post(server, "/embed", inputs=ids) == post(server, "/embed", inputs=TEXTS)
    assert post(server, "/embed", inputs=ids[0], prompt_name="query") == post(
        server, "/embed", inputs=TEXTS[0], prompt_name="query"
    )


def test_rerank(server, models):
    model = models["reranker"]
    assert post(server, "/rerank", query="who?", texts=TEXTS) == model.rank("who?", TEXTS, activation="sigmoid")
    found = post(server, "/", query="who?", texts=TEXTS, raw_scores=True, return_text=True)
    assert found == [{**entry, "text": TEXTS[entry["index"]]} for entry in model.rank("who?", TEXTS, activation="none")]


def test_predict_tells_a_pair_from_a_batch(server, models):
    one, pair = models["classifier"].predict(["a", ("a", "b")], top_k=None)
    assert post(server, "/predict", inputs="a") == post(server, "/predict", inputs=["a"]) == one
    assert post(server, "/predict", inputs=["a", "b"]) == pair
    assert post(server, "/predict", inputs=[["a"], ["a", "b"]]) == [one, pair]
    (logit,) = post(server, "/predict", inputs=["a", "b"], model="reranker-float", raw_scores=True)
    assert logit["score"] == models["reranker"].predict([("a", "b")], activation="none")[0]["score"]


@pytest.mark.parametrize(
    ("kind", "items", "options"),
    [
        ("answerer", [{"question": "who?", "context": " ".join(TEXTS * 4)}, {"question": "", "context": ""}], {}),
        ("tagger", tiny.TEXTS, {"aggregation": "first"}),
        ("masked", ["a [MASK] [MASK]"], {"top_k": 3}),
    ],
)
def test_run_is_predict(server, models, kind, items, options):
    assert post(server, "/run", model=f"{kind}-float", inputs=items, options=options) == models[kind].predict(
        items, **options
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", '{"inputs": []}', 400, "empty"),
        ("/embed", '{"inputs": ""}', 400, "empty"),
        ("/embed", '{"inputs": {"a": 1}}', 422, "inputs has the wrong type"),
        ("/embed", '{"input": "a"}', 422, "inputs: field required"),
        ("/embed", '{"inputs": ', 422, "must be a JSON object"),
        ("/embed", '{"inputs": "a\\ud800"}', 422, "Unicode"),
        ("/embed", '{"inputs": [99999]}', 422, "outside the vocabulary"),
        ("/embed", '{"inputs": "a", "prompt_name": "qery"}', 422, "Did you mean 'query'"),
        ("/embed", f'{{"inputs": ["a", "{"a " * 99}"], "truncate": false}}', 422, "item 1: the text has 101 tokens"),
        ("/predict", '{"inputs": ["a", "b", "c"]}', 422, "Send a batch as"),
        ("/predict", '{"inputs": "a", "model": "/etc/passwd"}', 404, "no model '/etc/passwd'"),
        ("/run", '{"inputs": ["a"]}', 422, "name the model"),
        ("/run", '{"inputs": [1], "model": "tagger-float"}', 422, "item 0"),
        ("/run", '{"inputs": ["a"], "model": "tagger-float", "options": {"self": 1}}', 422, "unknown option"),
        ("/", '{"inputs": "a", "parameters": {}}', 422, "Post it to /models/NAME"),
        ("/models/tagger-float", '{"inputs": "a", "parameters": {"stride": 1}}', 422, "unknown parameter"),
        ("/", '{"query": 1}', 422, "query"),
        ("/nowhere", "{}", 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_why(server, path, body, status, message):
    response = server.post(path, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == status and message in response.json()["error"] and response.json()["error_type"]


def test_the_server_describes_itself(server):
    info = server.get("/info").json()
    assert (info["model_id"], info["max_input_length"], info["max_client_batch_size"]) == ("embedder-float", 96, 2048)
    assert info["models"][2]["labels"] == ["bad", "fair", "good"] and server.get("/health").status_code == 200
    assert {"/v1/embeddings", "/embed", "/rerank", "/predict", "/run"} <= server.get("/openapi.json").json()[
        "paths"
    ].keys()
    assert "swagger" in server.get("/docs").text
    before = server.metric("octavo_items_total")
    post(server, "/embed", inputs=["a", "b"])
    assert server.metric("octavo_items_total") == before + 2
