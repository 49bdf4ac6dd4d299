"""A module of marked functions is a worker."""

import importlib
import sys
import textwrap

import pytest
from support import until

import mop

TASKS = """
import functools
from dataclasses import dataclass
@dataclass
class Order:
    count: int
def logged(function):
    def wrapper(*args, **kwargs): return function(*args, **kwargs)
    return wrapper
def with_base(function):
    def wrapper(**given): return function(100, **given)
    return wrapper
@logged
@mop.step
def store(order: Order): return mop.current().store.increment("sold", order.count)
@mop.step(name="sizes", batch=3, wait="10s")
def measure(items: list[Order]): return [len(items) * item.count for item in items]
arrived = []
@mop.step(concurrency=2, rate="1000/s")
async def meet(name):
    arrived.append(name)
    while len(arrived) < 2: await asyncio.sleep(0.01)
    return sorted(arrived)
@mop.action
@functools.cache
def start(text: str, times: int = 2):
    "Repeat it."
    return text * times + mop.current().settings["end"]
@with_base
@mop.action
def offset(base, n: int): return base + n
@mop.on("order.*")
async def hear(order: Order): await mop.current().aio.shared.increment("heard", order.count)
listen = hear
class Report(mop.Worker):
    @mop.action
    def lean(self): return "worker_runtime.host.modules" not in sys.modules
"""


def test_a_task_is_one_function_two_lines_and_one_call(app):
    (app.folder / "tasks.py").write_text("import mop\n@mop.step\ndef double(n): return 2 * n\n")
    app.start('[workers.tasks]\ntarget = "tasks"')
    assert app.client.routes.start("double", 21).wait() == 42

    (app.folder / "tasks.py").write_text("import mop\n@mop.step\ndef double(n): return [n, n]\n")
    assert app.cli("reload").returncode == 0
    app.client.restart("tasks")
    assert app.client.routes.start("double", 21).wait() == [21, 21]


def test_functions_do_all_that_methods_do_beside_a_class_and_from_a_template(app):
    config = """
    workers.tasks = { target = "app", settings = { end = "!" }, template = true }
    workers.report.target = "app:Report"
    """
    client = app.start(config, TASKS).client
    routes = client.routes
    assert routes.start("store", {"count": 2}).wait() == 2
    assert routes.wait_all(routes.start_many("sizes", [{"count": n} for n in (1, 2, 3)])) == [3, 6, 9]
    assert routes.wait_all(routes.start_many("meet", ["a", "b"])) == [["a", "b"]] * 2
    assert "111!" in app.cli("call", "tasks", "start", "text=1", "times=3").stdout
    listed = app.cli("call", "tasks").stdout
    assert all(word in listed for word in ("times", "Repeat it.", "offset")) and "lean" not in listed
    assert client.call("tasks", "offset", {"n": 4}) == 104
    client.bus.publish("order.made", {"count": 1})
    client.bus.publish("order.paid", {"count": 10})
    assert until(lambda: (heard := client.shared.get("heard") or 0) > 10 and heard) == 11
    assert client.call("report", "lean") is True


MISTAKES = {
    "bare": ("class Mail(mop.Worker): pass", 'as in target = "bare:Mail"'),
    "twice": (
        "@mop.on('a')\ndef hear(v): pass\n@mop.on('b')\ndef hear(v): pass",
        "@mop.on on twice.hear, line 2",
    ),
    "eaten": ("@(lambda function: None)\n@mop.step\ndef add(v): pass", "@mop.step on eaten.add"),
    "dotted.run": ("def run(): pass", 'did you mean "dotted:run"?'),
    "one:add": ("@mop.step\ndef add(v): pass", 'make its module the target, as in target = "one"'),
}


def test_check_names_each_mistake(app):
    names = {target: target.replace(":", ".").split(".")[0] for target in MISTAKES}
    for target, (code, _) in MISTAKES.items():
        (app.folder / f"{names[target]}.py").write_text(f"import mop\n{code}\n")
    done = app.write("".join(f'workers.{name}.target = "{it}"\n' for it, name in names.items())).cli("check")
    assert done.returncode and [text for _, text in MISTAKES.values() if text not in done.stderr] == []

    done = app.write('workers.a.target = "jobs/tasks.py"\nworkers.b.target = "a b"\nhttp.app = "web"').cli(
        "check"
    )
    assert 'must be a module or module:attribute, as in "jobs.tasks" or' in done.stderr
    assert "workers.b.target" in done.stderr and "http.app: 'web' must be module:attribute" in done.stderr


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, code):
        path = tmp_path / "shop_jobs" / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"import mop\n{textwrap.dedent(code)}\n")
        importlib.invalidate_caches()
        return f"shop_jobs.{name}".removesuffix(".__init__")

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in [name for name in sys.modules if name.startswith("shop_jobs")]:
        del sys.modules[name]


def test_an_imported_function_is_offered_only_if_it_is_exported(write):
    write("__init__", "from shop_jobs.mail import hear, send\n__all__ = ['send']")
    write("mail", "@mop.step\ndef send(v): return 'sent'\n@mop.on('a')\ndef hear(v): raise AssertionError")
    user = write("user", "from shop_jobs.mail import *\n@mop.step\ndef notify(v): return send(v)")
    with mop.testing.harness(user) as h:
        assert (h.worker.name, h.step("notify")) == ("user", "sent")
        h.publish("a")
        with pytest.raises(mop.NotFound):
            h.step("send")
    with mop.testing.harness(importlib.import_module("shop_jobs")) as h:
        h.publish("a")
        assert h.step("send") == "sent"


def test_what_a_module_marks_is_its_own_wherever_it_was_written(write):
    write("tools", "def scaler(by): return mop.step(lambda n: n * by)\ndef negate(n): return -n")
    code = "from shop_jobs import tools\ntriple = tools.scaler(3)\nminus = mop.step(tools.negate)"
    with mop.testing.harness(write("tasks", code)) as h:
        assert (h.step("triple", 2), h.step("minus", 2)) == (6, -2)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def initialize(): pass", "tasks.initialize would never be called, since a module has no hooks"),
        ("async def do_work(): pass", "tasks.do_work would never be called"),
        ("def prepare(settings): pass", "tasks.prepare would never be called"),
        ("replicas = 4", "tasks.replicas would be ignored; set a module's options in mop.toml"),
        ("@mop.step\ndef add(a, b): pass", "tasks.add must take only one value"),
        ("@mop.on('a')\ndef hear(v): yield", "tasks.hear has a `yield`"),
        ("@mop.step(batch=2)\ndef add(a, /, *, b): pass", "tasks.add must take only one value"),
        ("@mop.action\ndef size(self): pass", "the function size has @mop.action and takes self"),
        ("@mop.step(name='work')\ndef again(v): pass", "the step work is offered by both"),
    ],
)
def test_what_would_be_ignored_is_refused(write, code, message):
    target = write("tasks", f"@mop.step\ndef work(v): pass\n{code}")
    with pytest.raises(mop.Error, match=message), mop.testing.harness(target):
        pass


def test_a_module_that_only_imports_marks_is_told_how_to_offer_them(write):
    write("mail", "@mop.step\ndef send(v): pass")
    target = write("tasks", "from shop_jobs.mail import send")
    with pytest.raises(mop.Error, match=r"add __all__ = \['send'\]"), mop.testing.harness(target):
        pass


def test_names_of_the_modules_own_are_left_alone(write):
    code = """
    from threading import Thread as start
    interval, threads = 5, []
    def initialize(): threads.append("once")
    def stop(container): raise AssertionError
    initialize()
    @mop.action
    def seen(): return [interval, *threads]
    """
    with mop.testing.harness(write("tasks", code)) as h:
        assert h.call("seen") == [5, "once"]
