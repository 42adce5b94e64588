import threading

import pytest
import tiny
from checks import assert_same_bits

import octavo
from octavo.model import entry_of
from octavo.server.batcher import Batcher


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
    calls = [(tiny.TEXTS[:1], {}), (tiny.TEXTS * 4, {"prompt_name": "query"}), (tiny.TEXTS[:2], {"dimensions": 5})]
    futures = [batcher.submit(texts, **options) for texts, options in calls]
    assert batcher.finish(*futures) == [31]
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
