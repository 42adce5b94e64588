import threading

import numpy as np
import pytest
import tiny
from checks import assert_same_bits

import octavo
from octavo import _core
from octavo.model import entry_of
from octavo.server.batcher import Batcher
from octavo.support import system


class HeldBatcher:
    """Waits after its first batch, so that requests can be made to queue up."""

    def __init__(self, model, budget):
        self.model, self.batches, self._held, self._go = model, [], threading.Event(), threading.Event()
        self._batcher = Batcher(entry_of(model).predictor, 1, budget, self._on_batch)
        self.submit(["first"])
        self._held.wait()

    def _on_batch(self, items, tokens):
        self.batches.append(items)
        self._held.set()
        self._go.wait()

    def submit(self, texts, **options):
        return self._batcher.submit(
            [(text, None) for text in texts], entry_of(self.model).predictor.task.request(options)
        )

    def finish(self, *futures):
        self._go.set()
        for future in futures:
            future.exception()
        self._batcher.close()
        return self.batches[1:]


def test_requests_with_different_options_share_a_batch_and_keep_their_bits(embedder):
    batcher = HeldBatcher(embedder, budget=10_000)
    calls = [(tiny.TEXTS[:1], {}), (tiny.TEXTS[:4] * 4, {"prompt_name": "query"}), (tiny.TEXTS[:2], {"dimensions": 5})]
    futures = [batcher.submit(texts, **options) for texts, options in calls]
    assert batcher.finish(*futures) == [19]
    for future, (texts, options) in zip(futures, calls, strict=True):
        assert_same_bits(future.result().results, embedder.predict(texts, **options))


def test_a_small_request_is_in_the_next_batch_and_a_cancelled_one_in_none(embedder):
    batcher, order = HeldBatcher(embedder, budget=30), []
    large, left, small = batcher.submit(["a"] * 100), batcher.submit(["a"] * 50), batcher.submit(["a"])
    left.cancel()
    small.add_done_callback(lambda _: order.append(len(batcher.batches) - 1))
    assert batcher.finish(large, small) == [10] * 10 + [1] and order == [1]


def test_an_item_that_the_model_cannot_take_fails_only_its_own_request(folders):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["unheard"])  # which the embedding table lacks
    model = octavo.compile(folders.folder("base"), tokenizer=tokenizer, recipe="float")
    batcher = HeldBatcher(model, budget=10_000)
    bad, good = batcher.submit(["a", "unheard"]), batcher.submit(["a cat"])
    assert batcher.finish(bad, good) == [3]
    assert_same_bits(good.result().results, model.predict(["a cat"]))
    with pytest.raises(octavo.OctavoError, match="item 1"):
        bad.result()


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_query_is_answered_while_a_long_document_holds_every_thread(embedder_file, monkeypatch, cpus):
    monkeypatch.setattr(system, "usable_cpus", lambda: cpus)
    model, began, may_end = octavo.load(embedder_file), threading.Event(), threading.Event()
    predictor, document = entry_of(model).predictor, "a cat " * 2000
    expected, compute = model.predict([document, "a"]), predictor.compute
    endless = _core.Program(model.isa, _core.Tuning())
    endless.add_step("wait", _core.python_step(lambda _: (began.set(), may_end.wait()), []), [])

    def compute_slowly(parts, threads):
        if any(item.text == document for item, _ in parts):
            endless.run([], [], [], threads, cpus, 2**50, 0, None, None)
        compute(parts, threads)

    monkeypatch.setattr(predictor, "compute", compute_slowly)
    batcher, request = Batcher(predictor, cpus, 512, lambda *_: None), predictor.task.request({})
    try:
        long = batcher.submit([(document, None)], request)
        long.add_done_callback(lambda _: began.set())  # in case it fails
        began.wait()
        short = batcher.submit([("a", None)], request).result(60)
        assert not long.done()
    finally:
        may_end.set()
    assert_same_bits(long.result().results + short.results, expected)
    batcher.close()


def test_many_lanes_keep_each_requests_order_and_bits(embedder):
    predictor, sizes = entry_of(embedder).predictor, np.random.default_rng(0).integers(1, 60, 24)
    batcher = Batcher(predictor, 16, 200, lambda *_: None)
    calls = [(tiny.TEXTS * 60)[start : start + size] for start, size in enumerate(sizes)]
    futures = [batcher.submit([(text, None) for text in texts], predictor.task.request({})) for texts in calls]
    for future, texts in zip(futures, calls, strict=True):
        assert_same_bits(future.result().results, embedder.predict(texts))
    batcher.close()
    assert not batcher.is_alive
