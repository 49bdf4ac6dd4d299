"""The line of the user's code, the folding of alerts, and the saved list, with no MOP running."""

import contextlib
import os
import signal
import threading
from datetime import datetime

import pytest
from support import until

from mop.alerts import delivery, folding, outbox
from mop.alerts.wording import dated_if_late, word
from mop.config import application
from mop.config.file import ConfigError
from mop.config.own_code import find_line
from mop.config.workers import WorkerConfig
from mop.problems.saved import Saved, SavedFile

SITE = "/venv/lib/python3.12/site-packages"


def frames(title, *files, margin=""):
    lines = [f"{title} (most recent call last):"]
    for number, file in enumerate(files, 1):
        lines += [f'  File "{file}", line {number}, in work', f"    call({number})"]
    return "".join(f"{margin}{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "file"),
    [
        (
            frames("Traceback", "/srv/app.py", "/srv/db.py", f"{SITE}/requests/api.py", os.__file__),
            "/srv/db.py",
        ),
        (frames("Traceback", f"{SITE}/shop/feed.py", f"{SITE}/shopify/api.py"), f"{SITE}/shop/feed.py"),
        (
            frames("Traceback", "/srv/a.py") + "\nDuring handling\n\n" + frames("Traceback", "/srv/b.py"),
            "/srv/b.py",
        ),
        (frames("Main thread", "/srv/a.py") + frames("Thread 1", "/srv/b.py"), "/srv/a.py"),
        (frames("Traceback", "/srv/a.py", margin="    | "), "/srv/a.py"),
        (frames("Traceback", "<string>", application.__file__), None),
    ],
)
def test_the_line_is_the_users_own(text, file):
    line = find_line(text, WorkerConfig("feed", "shop.feed:Feed"))
    assert (line and line["file"]) == file
    assert not line or line["code"] == f"call({line['line']})"


def problem(worker, replica=0, message=""):
    about = {"worker": worker, "replica": replica, "step": None, "message": message, "line": None}
    since = "2030-01-01T00:00:00+00:00"
    return {
        "id": f"unwell:{worker}.{replica}",
        "kind": "unwell",
        "severity": "error",
        "since": since,
        **about,
    }


def told(changes):
    """`changes` are (time, method, problem)."""
    folder, news = folding.Folding({}, [], 0.0), []
    for time, method, one in [*sorted(changes, key=lambda it: it[0]), (1e9, None, None)]:
        while (due := folder.next_due) is not None and due <= time:
            news += [(it.status, len(it.problems)) for it in folder.take(due)]
        if method:
            getattr(folder, method)(one, time)
    return news


def spell(one, start, end):
    return [(start, "opened", one), (end, "cleared", one)]


def test_alerts_are_folded():
    pair = [("open", 1), ("cleared", 1)]
    assert told(spell(problem("w"), 0, 0)) == pair
    assert told(it for n in range(50) for it in spell(problem("w", n), n, n + 5)) == pair
    assert told(it for n in range(500) for it in spell(problem("w"), n * 30, n * 30 + 5)) == pair * 3
    assert told(it for n in range(5) for it in spell(problem("w"), n * 86400, n * 86400 + 5)) == pair * 5
    assert told(it for n in range(50) for it in spell(problem(f"w{n}"), 0, 9)) == [
        ("open", 50),
        ("cleared", 50),
    ]
    trickle = told((n * 1.5, "opened", problem(f"w{n}")) for n in range(40))
    assert len(trickle) == folding.BUSY_AFTER + 1 and sum(count for _, count in trickle) == 40


def test_users_text_stays_text_in_a_chat():
    message = "<!here> @channel [pay](http://x) & a@b.c"
    alert = word(folding.News("open", [problem("w", message=message)]), "shop", None, "")
    assert alert["text"].endswith("&lt;!here&gt; @\u200bchannel [pay]\u200b(http://x) &amp; a@b.c")
    assert alert["message"] == message


def test_an_outbox_is_bounded_and_goes_past_what_is_rejected():
    delivered, gate = [], threading.Event()

    def deliver(alert):
        gate.wait()
        if alert["n"] == 50:
            raise delivery.Rejected("it answered 400")
        delivered.append(alert["n"])

    box = outbox.Outbox(deliver, lambda failure: None)
    assert box.add({"n": n} for n in range(outbox.MOST_WAITING + 5)) == 5
    gate.set()
    until(lambda: not box.waiting())
    box.close()
    assert delivered == [n for n in range(5, outbox.MOST_WAITING + 5) if n != 50]


def load(folder, **alerts):
    document = {"workers": {"w": {"target": "app:w"}}, "alerts": alerts}
    return application.from_document(document, str(folder / "mop.toml"))


def test_a_delivery_that_hangs_is_ended(tmp_path, webhook, monkeypatch):
    monkeypatch.setattr(delivery, "TIME_LIMIT", 0.1)
    webhook.status, config = None, load(tmp_path, webhook=webhook.url, command=["sleep", "1000"])
    for destination in ("webhook", "command"):
        with pytest.raises(delivery.NotDelivered, match=r"did not finish|no answer"):
            delivery.Courier().deliver(config, destination, {})


def test_a_command_from_before_a_reload_and_a_new_one_both_hear_of_their_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "TIME_LIMIT", 1000)
    courier, threads, pids = delivery.Courier(), [], []
    for name in ("old", "new"):
        script = f"echo $$ > {name}.part; mv {name}.part {name}; exec sleep 1000"
        config = load(tmp_path, command=["sh", "-c", script])
        threads.append(threading.Thread(target=courier.deliver, args=(config, "command", {}), daemon=True))
        threads[-1].start()
        until((tmp_path / name).exists)
        pids.append(int((tmp_path / name).read_text()))
    try:
        courier.note_reaped(dict.fromkeys(pids, 0))  # as when the loop is the first to collect them
        until(lambda: not any(thread.is_alive() for thread in threads))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


@pytest.mark.parametrize(
    ("alerts", "said"),
    [
        ({"webhook": "hooks.example/unguessable"}, "must be a URL"),
        ({"webhook": ["http://a"]}, "must be a URL"),
        ({"command": "./page.sh"}, "was not found"),
        ({"command": ["echo", "${replica}"]}, "only for a worker"),
        ({"webhok": ""}, "did you mean webhook"),
    ],
)
def test_mistakes_are_named(tmp_path, alerts, said):
    with pytest.raises(ConfigError, match=said) as caught:
        load(tmp_path, **alerts)
    assert "unguessable" not in str(caught.value)


def test_a_saved_list_that_is_damaged_or_newer_counts_as_empty(tmp_path):
    file, path, saved = SavedFile(str(tmp_path)), tmp_path / "problems.json", Saved(problems=[problem("w")])
    file.write(saved)
    until(lambda: file.read() == saved)
    whole = path.read_text()
    for text in (
        whole[:-9],
        whole.replace('"format":1', '"format":2'),
        whole.replace("2030", "x"),
        "[]",
        "\0",
    ):
        path.write_text(text)
        assert file.read() == Saved()


def test_a_cleared_alert_names_what_is_still_open_and_a_late_one_its_time():
    failing = problem("pay", None, "it has failed 4 times") | {"kind": "step_failing", "step": "charge"}
    left = [failing | {"kind": "failed_runs", "message": "3 failed runs"}, problem("other", 0, "unrelated")]
    alert = word(folding.News("cleared", [failing]), "shop", None, failing["since"], left)
    assert alert["text"].endswith("charge no longer fails time after time\nStill open: 3 failed runs")
    made = datetime.fromisoformat(alert["time"]).timestamp()
    assert dated_if_late(alert, made + 2) == alert
    assert dated_if_late(alert, made + 600)["text"] == f"Delayed from {alert['time']}. {alert['text']}"
