import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, until


@pytest.fixture
def example(checkout, app):
    """Copies one into the folder of `app`. Each keyword changes a duration, to keep the test quick."""

    def copy(name, **durations):
        leftovers = shutil.ignore_patterns(".mop", "__pycache__")
        shutil.copytree(checkout / "docs/examples" / name, app.folder, ignore=leftovers, dirs_exist_ok=True)
        config = app.config.read_text()
        for key, duration in durations.items():
            config, changed = re.subn(rf'\b{key} = "\w+"', f'{key} = "{duration}"', config)
            assert changed == 1
        return app.write(config)

    return copy


def said(app, worker, start):
    return [line.removeprefix(start) for line in app.messages(worker) if line.startswith(start)]


@pytest.mark.parametrize("victim", ["the worker", "everything"])
def test_the_consumer_resumes_after_kill_9(example, victim):
    app = example("consumer", interval="5ms").start()
    orders = app.folder / "orders.txt"
    first, size = orders.read_text().split(), orders.stat().st_size
    until(lambda: app.client.store.get_offset("orders.txt", 0) == size, "the end of the file")
    until(lambda: said(app, "consumer", "shipped ") == first, "each order, once")

    pid = app.worker("consumer")["pid"]
    if victim == "everything":
        app.process.send_signal(signal.SIGSTOP)  # so that it cannot replace the worker
    os.kill(pid, signal.SIGKILL)
    if victim == "everything":
        app.kill()
        app.start()
        first = []  # the log begins anew
    with orders.open("a") as file:
        file.write("yams\nzucchini\n")

    until(lambda: "shipped zucchini" in app.messages("consumer"), "the new orders")
    assert said(app, "consumer", "shipped ") == [*first, "yams", "zucchini"]
    assert said(app, "consumer", "resuming at byte ")[-1] == str(size)


def test_the_event_worker_sends_each_letter_once_on_four_threads(example):
    app = example("threads").start()
    assert app.cli("call", "mailer", "send", "count=12").returncode == 0

    app.wait_for_worker("mailer", lambda it: it["stats"]["messages_processed"] == 12)
    assert app.client.shared.get("sent") == 12
    assert app.stop() == 0
    sent = [line.split(" on thread ") for line in said(app, "mailer", "sent letter ")]
    assert sorted(int(letter) for letter, _ in sent) == list(range(12))
    assert len({thread for _, thread in sent}) == 4


def test_the_batch_worker_drains_its_backlog_and_then_rests(example):
    app = example("backlog").start()

    app.wait_for_worker("archiver", lambda it: it["stats"]["execution_count"] == 11 and it["next_run"])
    assert app.stop() == 0
    assert said(app, "archiver", "archived ") == ["100 orders"] * 10 + ["50 orders"]


def test_retries_hide_a_short_fault_and_the_breaker_bridges_a_long_one(example):
    app = example("flaky", interval="20ms", reset_after="500ms").start()

    def breaker_becomes(state):
        app.wait_for_worker("billing", lambda it: it["breakers"].get("gateway", {}).get("state") == state)

    app.client.call("gateway", "fail", {"calls": 2})
    receipt = app.client.shared.get("receipts", 0) + 1
    until(lambda: str(receipt) in said(app, "billing", "charged, with receipt "), "a charge")
    assert [line[0] for line in said(app, "billing", "charge failed, attempt ")] == ["1", "2"]
    assert not said(app, "billing", "gave up")

    app.client.call("gateway", "fail", {"calls": 1000})
    breaker_becomes("open")
    until(lambda: said(app, "billing", "not calling: the breaker 'gateway' is open after 2"), "a refusal")
    receipts = app.client.shared.get("receipts")

    app.client.call("gateway", "fail", {"calls": 0})
    breaker_becomes("closed")
    assert app.client.shared.get("receipts") > receipts


def test_the_unit_tests_pass(example):
    folder = example("unit_test").folder
    command = [sys.executable, "-m", "pytest"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=2 * PATIENCE)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout
    assert not (folder / ".mop").exists()


def test_a_page_links_to_every_example(checkout):
    text = "".join(path.read_text() for path in [checkout / "README.md", *checkout.glob("docs/*.md")])
    folders = [path.parent.name for path in checkout.glob("docs/examples/*/mop.toml")]
    assert folders
    assert [name for name in folders if f"examples/{name})" not in text] == []
