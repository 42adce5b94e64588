"""The routes, through the clients that people already have. Every result has the bits of `predict`."""

import numpy as np
import openai
import pytest
import tiny
import transformers
from checks import assert_same_bits
from huggingface_hub import InferenceClient
from sentence_transformers import SentenceTransformer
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


def test_fill_mask_gives_the_pipelines_sequences(server, folders):
    reference = transformers.pipeline("fill-mask", folders.folder("masked"))
    fills = InferenceClient(f"{server.url}/models/masked-float", token="unused").fill_mask("The cat [MASK], Lyon.")
    assert [fill.sequence for fill in fills] == [fill["sequence"] for fill in reference("The cat [MASK], Lyon.")]


def test_input_type_and_a_similaritys_parameters_pick_the_prompt(server, folders):
    reference, texts = SentenceTransformer(folders.folder("embedder"), device="cpu"), TEXTS[:3]
    queries, documents = reference.encode_query(texts), reference.encode_document(texts)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    for kind, expected in (("query", queries), ("search_document", documents)):
        found = client.embeddings.create(model="any", input=texts, user="someone", extra_body={"input_type": kind})
        np.testing.assert_allclose([entry.embedding for entry in found.data], expected, atol=1e-5)
        for path in ("/", "/embed"):
            np.testing.assert_allclose(post(server, path, inputs=texts, input_type=kind), expected, atol=1e-5)
    inputs = {"source_sentence": texts[0], "sentences": texts[1:]}
    for path in ("/", "/similarity"):
        found = post(server, path, inputs=inputs, parameters={"prompt_name": "query"})
        np.testing.assert_allclose(found, queries[1:] @ queries[0], atol=1e-5)


def test_a_field_is_honoured_wherever_clients_put_it(server, models):
    expected = [vector.tolist() for vector in models["embedder"].predict(["a cat"], dimensions=8, normalize=False)]
    assert post(server, "/embed", inputs="a cat", parameters={"dimensions": 8}, normalize=0) == expected
    body = '{"inputs": "a cat", "dimensions": 8, "normalize": "false", "task": null, "options": {"use_cache": false}}'
    for encoding in ("utf-8-sig", "utf-16"):
        response = server.post("/", content=body.encode(encoding), headers={"Content-Type": "application/json"})
        assert response.json() == expected
    assert post(server, "/models/classifier-float", inputs=TEXTS[-1], raw_scores=True, truncation_direction="Left") == (
        models["classifier"].predict(TEXTS[-1:], top_k=None, activation="none", truncation_side="left")
    )
    assert server.post("/embed", content=body, headers={"Content-Type": "text/plain"}).status_code == 422


def test_a_gateways_own_field_is_passed_over(server):
    assert post(server, "/embed", inputs="a", trace_id=7) == post(server, "/embed", inputs="a")


def test_long_texts_and_large_answers_keep_their_bits(server, models):
    """These are tokenized by the library's batch call, and read or written off the event loop."""
    text = " ".join(TEXTS) * 10
    for kind, item in (("tagger", text), ("answerer", {"question": "who?", "context": text})):
        assert post(server, "/run", model=f"{kind}-float", inputs=[item]) == models[kind].predict([item])
    texts = [text * 10, *TEXTS * 20]
    assert post(server, "/embed", inputs=texts) == [vector.tolist() for vector in models["embedder"].predict(texts)]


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
        ("/embed", '{"inputs": ["a", 1]}', 422, "inputs has the wrong type"),
        ("/embed", '{"inputs": [1, "a"]}', 422, "inputs has the wrong type"),
        ("/embed", '{"inputs": [["1"]]}', 422, "inputs has the wrong type"),
        ("/predict", '{"inputs": [["a"], "b"]}', 422, "inputs has the wrong type"),
        ("/embed", '{"inputs": "a", "dimension": 8}', 422, "Did you mean 'dimensions'"),
        ("/embed", '{"inputs": "a", "options": {"prompt": "b"}}', 422, "unknown parameter 'options'"),
        ("/embed", '{"inputs": "a", "trace_id": 1, "output_dtype": "int8"}', 422, "unknown parameter 'output_dtype'"),
        ("/run", '{"inputs": ["a"], "trace_id": 1}', 422, "unknown parameter 'trace_id'"),
        ("/embed", '{"inputs": "a", "input_type": "clustering"}', 422, "unknown input_type"),
        ("/embed", '{"inputs": "a", "dimensions": 8, "parameters": {"dimensions": 4}}', 422, "given twice"),
        ("/", '{"inputs": {"source_sentence": "a", "sentences": []}, "parameters": {"p": 1}}', 422, "unknown param"),
        ("/models/answerer-float", '{"inputs": {"question": "a"}, "top_k": 2}', 422, "unknown parameter"),
        ("/embed", f'{{"inputs": [{"null," * 300_000}null]}}', 422, "limit of 2,048 items"),
        ("/run", f'{{"inputs": [{"[]," * 300_000}[]]}}', 422, "limit of 2,048 items"),
        ("/run", f'{{"inputs": {"[" * 900}{"]" * 900}}}', 422, "nested more than 64 deep"),
    ],
    ids=lambda value: str(value)[:40],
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
    assert info["served_model_name"] == "embedder-float"
    assert server.get("/").json() == server.get("/ping").json() == server.get("/health").json()
    body = server.get("/openapi.json").json()["paths"]["/similarity"]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    assert "prompt_name" in fields and fields["inputs"]["required"] == ["source_sentence", "sentences"]
    assert "swagger" in server.get("/docs").text
    before = server.metric("octavo_items_total")
    post(server, "/embed", inputs=["a", "b"])
    assert server.metric("octavo_items_total") == before + 2
