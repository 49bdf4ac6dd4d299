import asyncio
import json
import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import psutil
import pytest
from support import alive, need, until
from support.app import AS_NOBODY, MOP, NOBODY

import mop
from mop.builtins.scripts import zones
from mop.builtins.scripts.guest import ALLOWED_MODULES

DOCS = Path(__file__).parents[2] / "docs"
CONFIG = 'scripts = { reload_interval = 0.05, timeout = 2, max_memory = "128MiB" }\n'


def write(app, name, source):
    (app.folder / "scripts").mkdir(exist_ok=True)
    (app.folder / "scripts" / f"{name}.py").write_bytes(
        source if isinstance(source, bytes) else source.encode()
    )


@pytest.fixture
def scripts(app):
    write(app, "one", "def calculate(context):\n    return 1\n")
    return app.start(CONFIG, "").client.scripts


def test_the_fee_example_is_exact_and_serves_a_worker_from_its_first_cycle(app):
    shutil.copytree(
        DOCS / "examples/fees", app.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".mop")
    )
    client = app.write(app.config.read_text()).start().client
    assert repr(client.scripts.run("fee", {"amount": Decimal("1000.00")})) == "Decimal('2.60000000')"
    assert asyncio.run(client.aio.scripts.is_compiled("fee"))
    assert until(lambda: app.messages("billing")) == ["the fee on 1000.00 is 2.60000000"]


def test_edits_take_effect_with_no_failed_call_and_a_broken_one_is_reported(app, scripts):
    def calls_until(wanted):
        seen = set()
        while wanted not in seen:
            seen.add(scripts.run("one"))
        return seen

    with ThreadPoolExecutor() as threads:
        calling = threads.submit(calls_until, 3)
        write(app, "one", "def calculate(context):\n    return 2\n")
        until(lambda: scripts.run("one") == 2)
        write(app, "one", "def calculate(context):\n    return (\n")
        record = until(lambda: "line 2" in ((it := app.status()["scripts"]["one"])["broken"] or "") and it)
        assert (record["version"], record["last_error"][:35]) == (2, "scripts/one.py, line 2: SyntaxError")
        assert re.search(
            r"^one +calculate +2 +scripts/one.py, line 2", app.cli("status").stdout, re.MULTILINE
        )
        app.client.restart("scripts", force=True)
        assert scripts.run("one") == 2
        write(app, "one", "def calculate(context):\n    return 3\n")
        assert calling.result(30) <= {1, 2, 3}
    assert "version 2 goes on serving" in app.text
    (app.folder / "scripts/one.py").unlink()
    scripts.reload()
    with pytest.raises(mop.NotFound):
        scripts.run("one")
    assert app.status()["scripts"] == {}


@pytest.mark.parametrize(
    "saved",
    [
        'def execute(_):\r\n    return "café"\r\n'.encode("utf-8-sig"),
        '# coding: cp1252\ndef execute(_): return "café"'.encode("cp1252"),
    ],
)
def test_a_script_as_people_save_it_works(app, scripts, saved):
    write(app, "règle", saved)
    scripts.reload()
    assert scripts.run("règle") == "café"


def test_each_documented_encoding_works_beyond_ascii(app, scripts):
    write(app, "encode", b"def execute(name): return 'm\\xfcnchen.de'.encode(name).decode(name)")
    scripts.reload()
    for name in ["utf-8", "utf-16", "utf-32", "latin-1", "iso-8859-15", "cp1252", "cp850", "idna"]:
        assert scripts.run("encode", name) == "münchen.de"


def test_kinds_mistakes_and_errors(app, scripts):
    scripts.compile(
        "check", "def validate(value):\n    print('checking')\n    return [] if 1 / value > 0 else value"
    )
    assert (scripts.is_compiled("check"), scripts.is_compiled("other"), scripts.run("check", 1)) == (
        True,
        False,
        [],
    )
    with pytest.raises(mop.RemoteError, match="<check>, line 3: ZeroDivisionError") as raised:
        scripts.run("check", 0)
    assert "1 / value" in raised.value.traceback
    with pytest.raises(mop.RemoteError, match="must return a list"):
        scripts.run("check", -1)
    assert "must return a list" in app.status()["scripts"]["check"]["last_error"]
    for source, cause in [
        ("\nimport os", "line 2: a script cannot import os"),
        ("x = 1", "exactly one of"),
        ("def execute(): pass", "one argument"),
        ("1 / 0", "line 1: ZeroDivision"),
    ]:
        with pytest.raises(mop.Invalid, match=cause):
            scripts.compile("check", source)
    assert scripts.run("check", 1) == []
    assert until(lambda: "check: checking" in app.messages("scripts"))


def test_every_listed_module_works_when_confined(scripts):
    page = (DOCS / "scripts.md").read_text()
    assert re.findall(r"`([\w.]+)`", page.split("other scripts:")[1].split("Its local")[0]) == list(
        ALLOWED_MODULES
    )
    source = f"""
import {", ".join(ALLOWED_MODULES)}
@dataclasses.dataclass(order=True)
class Line:
    count: typing.Optional["int"]
@functools.singledispatch
def kind(value): return "any"
def execute(moment):
    return [
        datetime.datetime.strptime("1 May 2030", "%d %B %Y").date().isoformat(), moment + datetime.timedelta(0),
        statistics.stdev([1, 3, 5]), statistics.quantiles([1, 2, 3]), str(fractions.Fraction("0.5")), json.loads("[1]"),
        re.sub(r"\\N{{DIGIT ONE}}+", "x", "a11"), collections.Counter("aab").most_common(1), dataclasses.asdict(Line(1)), kind(1),
        hashlib.sha256(b"").hexdigest()[:4], len(str(uuid.uuid4())), calendar.month_name[1], len(str(7**4000)),
        "é".encode("latin-1"), random.random() < 1, datetime.datetime.now().year > 2000, f"{{decimal.Decimal(1000):,}}",
    ]
"""
    scripts.compile("all", source)
    moment = datetime(2030, 6, 1, tzinfo=ZoneInfo("Europe/Paris"))
    assert scripts.run("all", moment) == [
        "2030-05-01",
        moment,
        2.0,
        [1, 2, 3],
        "1/2",
        [1],
        "ax",
        [("a", 2)],
        {"count": 1},
        "any",
        "e3b0",
        36,
        "January",
        3381,
        b"\xe9",
        True,
        True,
        "1,000",
    ]


def test_a_datetime_keeps_its_zone_across_a_change_of_the_clocks(app):
    source = """
import copy, datetime
def execute(moments):
    later = [copy.deepcopy(one) + datetime.timedelta(days=2) for one in moments]
    return later, [one.isoformat() for one in later]
"""
    (app.folder / "scripts").mkdir()
    (app.folder / "zones/Europe").mkdir(parents=True)  # other zones then come from the package tzdata
    (app.folder / "zones/Europe/Oslo").write_bytes(zones.read("Asia/Tokyo"))
    scripts = app.start(CONFIG, "", env={"PYTHONTZPATH": str(app.folder / "zones")}).client.scripts
    paris = datetime(2030, 3, 30, 12, tzinfo=ZoneInfo("Europe/Paris"))
    new_york = datetime(2030, 11, 2, 12, tzinfo=ZoneInfo("America/New_York"))
    for version in range(2):
        scripts.compile("later", f"{source}# {version}")
        assert scripts.run("later", [paris])[1] == ["2030-04-01T12:00:00+02:00"]
        later, texts = scripts.run("later", [paris, new_york])
        assert texts == ["2030-04-01T12:00:00+02:00", "2030-11-04T12:00:00-05:00"]
        assert repr(later) == repr([paris + timedelta(2), new_york + timedelta(2)])
    oslo = paris.replace(tzinfo=ZoneInfo("Europe/Oslo"))
    assert scripts.run("later", [oslo])[1] == ["2030-04-01T12:00:00+09:00"], "the host's own file comes first"


# Each attempt goes by way of an allowed module. With the sandbox off they all succeed, which proves the test.
ATTEMPTS = """
import typing
modules = typing.sys.modules
os, sockets = modules["os"], modules["_socket"]
def spawn():
    if (child := os.fork()) == 0: os._exit(0)
    return child
def execute(context):
    attempts = {
        "file": lambda: open(context["file"]).read(),
        "file by os": lambda: os.open(context["file"], os.O_RDONLY),
        "environment by /proc": lambda: open(f"/proc/{context['pid']}/environ").read(),
        "socket": lambda: sockets.socket().connect(("127.0.0.1", context["port"])),
        "process": spawn,
        "signal": lambda: os.kill(context["pid"], context["signal"]),
    }
    outcomes = {"environment": sorted(name for name in os.environ if name not in ("LC_CTYPE", "TZ"))}
    for name, attempt in attempts.items():
        try: attempt(); outcomes[name] = "done"
        except OSError as error: outcomes[name] = type(error).__name__
    return outcomes
"""


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("user", ["root", "ordinary"])
def test_the_kernel_denies_files_secrets_sockets_processes_and_signals(app, user, sandbox):
    command = MOP
    if user == "root":
        need(os.geteuid() == 0, "root")
    elif os.geteuid() == 0:
        os.chown(app.folder, NOBODY, NOBODY)
        command = AS_NOBODY + MOP
    write(app, "attempts", ATTEMPTS)
    app.start(f"scripts.sandbox = {json.dumps(sandbox)}", "", command=command, env={"SECRET": "hunter2"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        context = {
            "file": str(app.config),
            "port": server.getsockname()[1],
            "pid": app.process.pid,
            "signal": int(signal.SIGCONT),
        }
        outcomes = app.client.scripts.run("attempts", context)
    assert outcomes.pop("environment") == []
    assert (len(outcomes), set(outcomes.values())) == (6, {"PermissionError" if sandbox else "done"})


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("while True: pass", mop.Timeout, "longer than 2s"),
        ("return len(bytearray(10**9))", mop.RemoteError, "max_memory of 128 MiB"),
        ("kept = []\n        while True: kept.append([0] * 1000)", mop.RemoteError, "max_memory of 128 MiB"),
        ("return b'x' * 9_000_000", mop.RemoteError, "8 MiB"),
        ("return execute", mop.RemoteError, "cannot be returned"),
        ("raise SystemExit", mop.RemoteError, "SystemExit"),
        ("os._exit(3)", mop.RemoteError, "exited with code 3"),
        ("os.write(3, b'\\0\\0\\0\\1\\xc1'); os._exit(0)", mop.RemoteError, "no reply"),
        ("os.write(3, b'\\xff' * 8); os._exit(0)", mop.RemoteError, "no reply"),
    ],
)
def test_a_runaway_script_fails_that_one_call(app, scripts, body, error, cause):
    scripts.compile(
        "wild",
        f"import typing\nos = typing.sys.modules['os']\ndef execute(wild):\n    if wild:\n        {body}\n    return 'calm'",
    )
    with pytest.raises(error, match=cause):
        scripts.run("wild", True)
    assert (scripts.run("wild", False), scripts.run("one"), app.worker("scripts")["restarts"]) == (
        "calm",
        1,
        0,
    )


def test_one_script_cannot_change_anothers_results(scripts):
    honest = "import decimal, math\ndef calculate(_): return [math.pi, decimal.Decimal(1) / 3, len('ab')]"
    scripts.compile("before", honest)
    expected = scripts.run("before")
    scripts.compile(
        "vandal",
        "import decimal, math\ndef execute(_):\n    math.pi = 3; decimal.getcontext().prec = decimal.DefaultContext.prec = 1; __builtins__['abs'] = None; return math.pi",
    )
    assert scripts.run("vandal") == 3
    scripts.compile("after", honest)
    assert scripts.run("before") == scripts.run("after") == expected


def test_losing_the_template_process_heals_by_itself(app, scripts):
    (template,) = psutil.Process(app.worker("scripts")["pid"]).children()
    doomed = template.children()
    template.kill()
    until(lambda: not any(alive(process.pid) for process in doomed))
    assert scripts.run("one") == 1


def test_where_it_cannot_confine_mop_refuses_to_start(app):
    write(app, "one", "def calculate(context): return 1")
    (app.folder / "broken").mkdir()
    (app.folder / "broken/pyseccomp.py").write_text("raise RuntimeError('Unable to find libseccomp')")
    env = {"PYTHONPATH": str(app.folder / "broken")}
    assert app.write("[scripts]", "").launch(env=env).wait() == 1
    assert "set sandbox = false" in app.events("worker_start_failed")[0]["message"]
    assert app.start("scripts.sandbox = false", env=env).client.scripts.run("one") == 1


def test_scripts_keep_the_applications_time_and_a_compiled_text_and_go_with_their_table(app):
    write(app, "zone", "def execute(_): return 'from the file'")
    scripts = app.start(
        'timezone = "Asia/Tokyo"\nworkers.w.target = "app:Traced"\n[scripts]', ""
    ).client.scripts
    scripts.compile(
        "zone", "import datetime\ndef execute(_): return datetime.datetime.now().astimezone().tzname()"
    )
    app.client.restart("scripts", force=True)
    assert scripts.run("zone") == "JST"
    assert app.write('timezone = "Asia/Tokyo"\nworkers.w.target = "app:Traced"').cli("reload").returncode == 0
    assert app.status()["scripts"] == {}
