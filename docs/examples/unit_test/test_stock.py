from pathlib import Path

from stock import Stock

import mop


def test_it_asks_for_more_only_when_stock_is_low():
    with mop.testing.harness(Stock, settings={"item": "tea", "reorder_below": 5}) as h:
        assert h.call("receive", count=6) == 6
        h.cycle()
        assert h.published == []

        h.publish("order.created", {"count": 2})
        h.cycle()
        assert h.published == [("stock.low", "tea")]
        assert h.worker.store.get("level") == 4


def test_the_level_outlives_a_restart():
    with mop.testing.running(Path(__file__).with_name("mop.toml")) as client:
        client.call("stock", "receive", {"count": 6})
        client.restart("stock")
        assert client.call("stock", "receive", {"count": 1}) == 7
