"""The routes for search, through their real clients."""

import base64
import io
import json
import re
import shutil

import cohere
import huggingface_hub
import numpy as np
import openai
import PIL.Image
import pytest
from servers import serving
from tiny_search import IMAGES, LABELS, TEXTS

import octavo

ZERO_SHOT = "zero-shot-classification"


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(png(image)).decode()


@pytest.fixture(scope="module")
def files(folders, searchers, tmp_path_factory):
    found = {
        "embedder": folders.compiled_file("embedder"),
        "reranker": folders.compiled_file("reranker"),
        "splade": searchers.file("inference_free", "int8"),
        "colbert": searchers.file("original_colbert", "int8"),
        "towers": searchers.file("siglip", "int8"),
        "nli": searchers.file("nli", "int8", ZERO_SHOT),
        "clip": searchers.file("clip", "int8", ZERO_SHOT),
    }
    root = tmp_path_factory.mktemp("served")
    return {name: shutil.copy(file, root / f"{name}.octavo") for name, file in found.items()}


@pytest.fixture(scope="module")
def models(files):
    return {name: octavo.load(file) for name, file in files.items()}


@pytest.fixture(scope="module")
def server(files):
    with serving(*files.values(), "--max-pixels", 10_000, "--max-items", 20) as running:
        yield running


def test_cohere_s_clients_rerank(server, models):
    expected = models["reranker"].rank("where is lyon?", TEXTS, 3, activation="sigmoid")
    asked = {"query": "where is lyon?", "top_n": 3, "model": "rerank-v3.5"}
    second = cohere.ClientV2("unused", base_url=server.url)
    first = cohere.Client("unused", base_url=server.url).rerank(
        documents=[{"text": text} for text in TEXTS], return_documents=True, **asked
    )
    for found in (first, second.rerank(documents=TEXTS, max_tokens_per_doc=4000, **asked)):
        assert [{"index": one.index, "score": one.relevance_score} for one in found.results] == expected
    assert [one.document.text for one in first.results] == [TEXTS[one["index"]] for one in expected]
    cut, whole = (
        second.rerank(documents=[text], **asked, **more).results
        for text, more in (("the cat sat on", {"max_tokens_per_doc": 2}), ("the cat", {}))
    )
    assert cut == whole
    with pytest.raises(cohere.BadRequestError, match="top_n must be"):
        second.rerank(documents=TEXTS, **asked | {"top_n": 0})


def test_sparse_and_token_vectors_are_those_of_predict(server, models):
    for fields, options in (
        ({}, {}),
        ({"input_type": "search_query"}, {"route": "query"}),
        ({"prompt_name": "query"}, {"route": "query"}),
    ):
        found = server.post("/embed_sparse", json={"inputs": TEXTS, **fields}).json()
        assert [
            {"indices": [one["index"] for one in row], "values": [one["value"] for one in row]} for row in found
        ] == models["splade"].predict(TEXTS, **options)
        found = server.post("/embed_all", json={"inputs": TEXTS, **fields}).json()
        assert found == [matrix.tolist() for matrix in models["colbert"].predict(TEXTS, **options)]
    found = server.post("/embed_all", json={"inputs": TEXTS[0], "model": "embedder"}).json()
    assert found == [models["embedder"].predict(TEXTS[:1], per_token=True)[0].tolist()]


def test_tokenize_and_decode(server):
    (tokens,) = server.post("/tokenize", json={"inputs": "é cat"}).json()
    assert [(one["text"], one["special"], one["start"], one["stop"]) for one in tokens] == [
        ("[CLS]", True, None, None),
        ("é", False, 0, 2),
        ("cat", False, 3, 6),
        ("[SEP]", True, None, None),
    ]
    assert server.post("/tokenize", json={"inputs": ["é cat"], "add_special_tokens": False}).json() == [tokens[1:3]]
    ids = [one["id"] for one in tokens]
    assert server.post("/decode", json={"ids": ids}).json() == ["e cat"]
    assert server.post("/decode", json={"ids": [ids], "skip_special_tokens": False}).json() == ["[CLS] e cat [SEP]"]
    assert server.post("/decode", json={"ids": [10**9]}).status_code == 422


def test_images_and_text_are_embedded_in_one_request(server, models):
    inputs = [
        {"image": in_base64(IMAGES[0])},
        TEXTS[0],
        {"image": f"data:image/png;base64,{in_base64(IMAGES[1])}"},
        {"text": TEXTS[1]},
    ]
    expected = models["towers"].predict([IMAGES[0], TEXTS[0], IMAGES[1], TEXTS[1]], normalize=True)
    found = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").embeddings.create(model="towers", input=inputs)
    np.testing.assert_array_equal([one.embedding for one in found.data], expected)
    np.testing.assert_array_equal(server.post("/embed", json={"inputs": inputs}).json(), expected)
    np.testing.assert_array_equal(server.post("/models/towers", content=png(IMAGES[0])).json(), expected[:1])


def test_hugging_face_s_client_classifies_by_its_own_labels(server, models):
    client = huggingface_hub.InferenceClient(f"{server.url}/models/nli")
    found = client.zero_shot_classification(TEXTS[0], LABELS, multi_label=True)
    assert [list(map(dict, found))] == models["nli"].predict(TEXTS[:1], candidate_labels=LABELS, multi_label=True)
    found = huggingface_hub.InferenceClient(f"{server.url}/models/clip").zero_shot_image_classification(
        png(IMAGES[0]), LABELS
    )
    assert [list(map(dict, found))] == models["clip"].predict(IMAGES[:1], candidate_labels=LABELS)


def test_no_path_or_url_is_read_and_pixels_and_labels_are_limited(server, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    for image in (str(tmp_path / "a.png"), f"{server.url}/health", {"path": str(tmp_path / "a.png")}):
        for model, options in (("towers", {}), ("towers", {"route": "image"}), ("clip", {"candidate_labels": LABELS})):
            for item in ({"image": image}, image) if options or isinstance(image, dict) else ({"image": image},):
                reply = server.post("/run", json={"model": model, "inputs": [item], "options": options})
                assert reply.status_code == 422 and "reads no path or URL" in reply.text
    large = {"image": in_base64(PIL.Image.new("L", (80, 80)))}
    assert [server.post("/embed", json={"inputs": [large] * count}).status_code for count in (1, 2)] == [200, 413]
    cut_short = {"image": base64.b64encode(png(IMAGES[0])[:200]).decode()}
    assert "item 1: cannot read" in server.post("/embed", json={"inputs": ["a", cut_short]}).json()["error"]
    many = {"model": "nli", "inputs": ["a"] * 7, "options": {"candidate_labels": LABELS}}
    assert "21 items" in server.post("/run", json=many).json()["error"]


def test_each_request_is_logged_without_its_text_and_the_docs_need_no_other_host(files, tmp_path):
    with (tmp_path / "log").open("w") as log, serving(files["embedder"], "--api-key", "key", log=log) as server:
        links = re.findall(r'(?:src|href)="([^"]+)"', server.get("/docs").text)
        assert len(links) == 3 and all(link[0] == "/" and server.get(link).status_code == 200 for link in links)
        server.headers["Authorization"] = "Bearer key"
        server.post("/embed?secret", json={"inputs": ["secret", "the cat"], "model": "secret"})
        server.post("/models/secret", json={"inputs": "the", "parameters": {"secret": 1}})
        server.get("/secret")
    text = (tmp_path / "log").read_text()
    # A line is written when its request's work ends, which for a file is after its last byte. So order is free.
    lines = sorted(map(json.loads, text.splitlines()), key=lambda line: (line["route"], line["status"]))
    assert "secret" not in text
    assert [(line["route"], line["status"]) for line in lines] == [
        ("/docs", 200),
        ("/embed", 200),
        ("/models/NAME", 422),
        *[("other", 200)] * len(links),
        ("other", 404),
    ]
    assert (lines[1]["model"], lines[1]["items"], lines[1]["tokens"]) == ("embedder", 2, 12)


def test_an_image_is_never_read_as_text(server, models):
    towers, url = models["towers"], f"data:image/png;base64,{in_base64(IMAGES[0])}"
    (expected,) = towers.predict(IMAGES[:1], normalize=True)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    found = [client.embeddings.create(model="towers", input=[url]).data[0].embedding]
    found += towers.predict([url, {"text": float("nan"), "image": png(IMAGES[0])}], normalize=True)
    found += list(octavo.BatchPredictor(towers, "image", normalize=True)({"image": [url]})["embedding"])
    assert [list(vector) for vector in found] == [expected.tolist()] * 4
    with pytest.raises(octavo.OctavoError, match="not ndarray"):
        towers.predict([{"image": np.array(IMAGES[0])}])
