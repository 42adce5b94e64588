import asyncio

import pytest
import sentence_transformers
import tiny
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode

import octavo
from octavo.integrations import langchain, llama_index

TEXTS = [text for text in tiny.TEXTS if text]


@pytest.fixture(scope="module")
def prompted(folders):
    return octavo.compile(folders.folder("embedder"), recipe="float", prompts={"passage": "passage: "})


def test_both_embedders_use_the_models_query_and_document_prompts(prompted, folders):
    reference = sentence_transformers.SentenceTransformer(folders.folder("embedder"), device="cpu")
    query, document = (pytest.approx(own, abs=1e-5) for own in reference.encode(["query: a cat", "passage: a cat"]))
    chain, index = langchain.OctavoEmbeddings(prompted), llama_index.OctavoEmbedding(prompted)
    for found in (chain.embed_query, index.get_query_embedding):
        assert found("a cat") == query
    for found in (chain.aembed_documents, index.aget_text_embedding_batch):
        assert asyncio.run(found(["a cat"])) == [document]
    assert langchain.OctavoEmbeddings(prompted, query_prompt="passage: ").embed_query("a cat") == document
    assert index.to_dict() != llama_index.OctavoEmbedding(prompted, dimensions=8).to_dict()


def test_search_and_rerank_in_langchain(embedder_file, folders):
    store = InMemoryVectorStore.from_texts(TEXTS, langchain.OctavoEmbeddings(embedder_file, query_prompt=""))
    assert store.similarity_search(TEXTS[2], k=1)[0].page_content == TEXTS[2]
    model, documents = folders.compiled("reranker"), [Document(text, metadata={"n": n}) for n, text in enumerate(TEXTS)]
    best = langchain.OctavoReranker(model, top_n=2).compress_documents(documents, "who?")
    assert [own.metadata for own in best] == [
        {"n": entry["index"], "relevance_score": entry["score"]} for entry in model.rank("who?", TEXTS, 2)
    ]
    assert all(len(own.metadata) == 1 for own in documents)
    with pytest.raises(octavo.OctavoError, match="task is rerank"):
        langchain.OctavoReranker(embedder_file)


def test_search_and_rerank_in_llama_index(embedder_file, folders):
    embedding = llama_index.OctavoEmbedding(embedder_file, query_prompt="")
    index = VectorStoreIndex(
        [TextNode(text=text) for text in TEXTS], embed_model=embedding, transformations=[embedding]
    )
    nodes, model = index.as_retriever(similarity_top_k=4).retrieve(TEXTS[2]), folders.compiled("reranker")
    assert nodes[0].text == TEXTS[2]
    best = llama_index.OctavoReranker(model, top_n=2).postprocess_nodes(nodes, query_str="who?")
    assert [(node.text, node.score) for node in best] == [
        (nodes[entry["index"]].text, entry["score"]) for entry in model.rank("who?", [node.text for node in nodes], 2)
    ]
