"""After `mop restart`, what runs is what is on disk, and nothing stops for code that cannot be imported."""

import os
import shutil
import subprocess
import sysconfig

import psutil
import pytest
from support import PATIENCE, alive, until
from support.app import MOP, App

import mop

ONE = 'workers.w.target = "app:W"\n'


@pytest.mark.parametrize("code", ["def W(:", "import gone", "class W(mop.Worker): interval = 'soon'"])
def test_a_restart_onto_code_that_cannot_be_imported_stops_nothing(app, code):
    pid = app.start(ONE, "W = Traced").worker("w")["pid"]
    app.write_code(code)
    result = app.cli("restart", "w")
    assert (result.returncode, "nothing was restarted: workers.w" in result.stderr) == (1, True)
    assert (app.worker("w")["pid"], app.marks("stop"), app.cli("health").returncode) == (pid, [], 0)


def test_a_restart_may_move_or_rename_a_step_but_not_lose_or_double_one(app):
    def code(a, b):
        worker = "class {}(mop.Worker):\n    @mop.step(name={!r})\n    def step(self, _): return self.name\n"
        return worker.format("A", a) + worker.format("B", b)

    def restart(worker, *steps):
        app.write_code(code(*steps))
        return app.cli("restart", worker)

    config = 'workers.a.target = "app:A"\nworkers.b.target = "app:B"\nroutes.r.steps = ["{}"]'
    pid = app.start(config.format("join"), code("join", "other")).worker("a")["pid"]
    lost = restart("a", "joins", "other")
    assert (lost.returncode, app.worker("a")["pid"]) == (1, pid)
    assert "nothing was restarted: routes.r: no worker offers the step join; did you mean" in lost.stderr
    app.write_code(code("join", "join"))
    app.client.bus.publish("worker.restart", "b")
    app.wait_for_event("request_failed")
    assert "offered by both a and b" in app.events("request_failed")[0]["message"]

    assert "only with the other changes on disk" in restart("a", "spare", "join").stdout
    app.client.restart("b")
    assert app.client.routes.start("r").wait(PATIENCE) == "b"

    app.write(config.format("merge"), code("spare", "merge"))
    app.client.restart("b")
    app.client.reload()
    assert app.client.routes.start("r").wait(PATIENCE) == "b"


def test_a_restart_onto_a_missing_program_stops_nothing(app):
    shutil.copy(shutil.which("sleep"), app.folder / "serve")
    pid = app.start('workers.p.command = ["./serve", "600"]').worker("p")["pid"]
    (app.folder / "serve").unlink()
    assert "'./serve' was not found" in app.cli("restart", "p").stderr
    assert alive(pid)


VERSION = "import heavy\nclass W(mop.Worker):\n    @mop.action\n    def version(self): return heavy.VERSION"


def fork_servers(app):
    return {psutil.Process(it["pid"]).parent().ppid() for it in app.status()["workers"]}


@pytest.mark.parametrize("change", ["restart", "reload"])
def test_a_change_under_a_preloaded_module_is_picked_up_and_a_broken_one_harms_nothing(app, change):
    (app.folder / "heavy.py").write_text("import deep\nVERSION = [deep.VERSION, open('model.txt').read()]")
    (app.folder / "deep.py").write_text("VERSION = 1")
    (app.folder / "model.txt").write_text("old")
    config = 'preload = ["heavy"]\nworkers.other.target = "app:W"\n' + ONE
    (first,) = fork_servers(app.start(config, VERSION))

    def deploy(source):
        (app.folder / "deep.py").write_text(source)
        app.write(config + "workers.w.settings.v = 2")
        return app.cli(*(["restart", "w"] if change == "restart" else ["reload"])).returncode

    assert deploy("VERSION = (") != 0
    os.kill(app.worker("other")["pid"], 9)
    app.wait_for_restart("other")
    (app.folder / "model.txt").write_text("new")
    assert deploy("VERSION = 2") == 0
    assert [app.client.call(name, "version") for name in ("w", "other")] == [[2, "new"], [1, "old"]]
    app.client.restart("other")
    until(lambda: {it.pid for it in psutil.Process(app.process.pid).children()} == fork_servers(app))
    assert first not in fork_servers(app)
    assert not app.events("fork_server_exited")


def test_an_installed_library_stays_shared_until_it_changes(app):
    base = app.folder / "installed"
    site = sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)})
    os.makedirs(site)
    library = base.joinpath(site, "heavy.py")
    library.write_text("VERSION = 1")
    env = {"PYTHONUSERBASE": str(base), "PYTHONPATH": site}
    before = fork_servers(app.start('preload = ["heavy"]\n' + ONE, VERSION, env=env))
    app.client.restart("w")
    assert fork_servers(app) == before
    library.write_text("VERSION = 22")
    app.client.restart("w")
    assert app.client.call("w", "version") == 22


RELEASE = """
workers.w.target = "app:W"
workers.idle.target = "app:W"
workers.p.command = ["./serve"]
"""
CODE = """
class W(mop.Worker):
    @mop.action
    def version(self):
        import lazy
        return [VERSION, lazy.VERSION, open("data.txt").read()]
    @mop.action
    def fresh_connection(self): return mop.connect().store.get("kept")
"""


class Site:
    """Releases, and the link `current` to one of them."""

    def __init__(self, root, preamble="", link="current"):
        self.root, self._preamble, self.link = root, preamble, link
        self.releases = root / ("releases" if link == "current" else "versions")  # names that give no hint
        (root / "served").mkdir(parents=True)

    def deploy(self, number, copy_of=None):
        folder = self.releases / str(number)
        if copy_of:
            subprocess.run(["cp", "-a", folder.with_name(str(copy_of)), folder], check=True)
        App(folder).write(self._preamble + RELEASE, f"VERSION = {number}\n{CODE}")
        (folder / "lazy.py").write_text(f"VERSION = {number}")
        (folder / "data.txt").write_text(str(number))
        (folder / "serve").write_text(f"#!/bin/sh\ntouch {self.root}/served/{number}\nexec sleep 600\n")
        (folder / "serve").chmod(0o755)
        self.point_at(number)

    def point_at(self, number):
        (self.root / "next").symlink_to(f"{self.releases.name}/{number}")
        os.rename(self.root / "next", self.root / self.link)

    def delete(self, number):
        shutil.rmtree(self.releases / str(number))

    def command(self, inside, *arguments):
        line = f'cd {self.link} && exec "$@"' if inside else f'exec "$@" -c {self.link}/mop.toml'
        return ["sh", "-c", line, "-", *MOP, *arguments]

    def cli(self, inside, *arguments):
        command = self.command(inside, *arguments)
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True, timeout=2 * PATIENCE)


def start(app, site, inside, **options):
    app.config = site.root / site.link / "mop.toml"
    app.launch(site.command(inside, "run"), config=False, **options)
    app.wait_for_event("application_running")  # each try of the command costs a start of Python
    until(lambda: site.cli(inside, "health").returncode == 0)


@pytest.mark.parametrize(
    ("inside", "preamble", "copy_of"),
    [
        (False, "", None),
        (True, "", None),
        (True, 'preload = ["lazy"]\n', 1),
        (True, 'state_dir = "../state"\nstart_method = "spawn"\n', None),
        (False, 'state_dir = "var/state"\n', 1),
    ],
)
@pytest.mark.parametrize("link", ["current", "live"])
def test_a_deploy_by_moving_a_link(app, link, inside, preamble, copy_of):
    site = Site(app.folder, preamble, link)
    site.deploy(1)
    start(app, site, inside)
    with mop.connect(app.config) as client:
        client.store.put("kept", "safe")
    site.deploy(2, copy_of)
    for from_inside, name in [(False, "w"), (True, "p")]:
        assert site.cli(from_inside, "restart", name).stdout == f"Restarted {name}.\n"
    site.delete(1)
    with mop.connect(app.config) as client:
        assert client.call("w", "version") == [2, 2, "2"]
        assert client.call("idle", "fresh_connection") == "safe"
    assert (site.root / "served/2").exists()
    assert site.cli(inside, "reload").stdout == "Reloaded: nothing has changed.\n"
    assert (site.cli(True, "shutdown").returncode, app.wait()) == (0, 0)
    start(app, site, inside)
    assert mop.connect(app.config).store.get("kept") == "safe"


def test_the_state_follows_a_link_that_moved_while_mop_was_stopped_and_a_rollback(app):
    site = Site(app.folder, link="live")
    site.deploy(1)
    for move in (lambda: site.deploy(2), lambda: site.point_at(1), lambda: site.delete(2)):
        start(app, site, inside=False)
        count = mop.connect(app.config).store.increment("starts")
        assert app.stop() == 0
        move()
    start(app, site, inside=True)
    assert mop.connect(app.config).store.get("starts") == count == 3


def test_a_second_mop_is_refused_after_the_link_has_moved(app):
    site = Site(app.folder, "health.interval = 600\n", "live")
    site.deploy(1)
    start(app, site, inside=False)
    site.deploy(2)
    assert "already running" in site.cli(False, "run").stdout


def test_a_deploy_by_putting_another_folder_in_place(app):
    site = Site(app.folder)
    site.deploy(1)
    (site.root / "current").unlink()
    os.rename(site.root / "releases/1", site.root / "current")
    start(app, site, inside=True)
    os.rename(site.root / "current", site.root / "releases/1")
    site.deploy(2)
    (site.root / "current").unlink()
    os.rename(site.root / "releases/2", site.root / "current")
    assert site.cli(True, "restart", "w").returncode == 0
    site.delete(1)
    assert mop.connect(app.config).call("w", "version") == [2, 2, "2"]


@pytest.mark.parametrize("link", ["current", "live"])
def test_a_rollback_from_a_broken_release_loses_nothing(app, link):
    site = Site(app.folder, link=link)
    site.deploy(1)
    start(app, site, inside=False)
    mop.connect(app.config).store.put("kept", "safe")
    site.deploy(2)
    (site.releases / "2/app.py").write_text("def W(:")
    assert site.cli(False, "restart", "w").returncode == 1
    site.point_at(1)
    site.delete(2)
    assert site.cli(False, "restart", "w").returncode == 0
    assert mop.connect(app.config).call("w", "fresh_connection") == "safe"


def test_the_state_outlives_a_release_that_is_deleted_while_mop_is_stopped(app):
    site = Site(app.folder)
    site.deploy(1)
    start(app, site, inside=True)
    mop.connect(app.config).store.put("kept", "safe")
    app.stop()
    site.deploy(2)
    site.delete(1)
    start(app, site, inside=False)
    assert mop.connect(app.config).store.get("kept") == "safe"


@pytest.mark.parametrize("named", ["current", "releases/1"])
def test_each_worker_keeps_the_libraries_and_programs_of_its_own_release(app, named):
    site = Site(app.folder)
    code = """
    class W(mop.Worker):
        @mop.action
        def versions(self):
            import library
            return [library.VERSION, int(subprocess.check_output(["tool"]))]
    """

    def deploy(number):
        site.deploy(number)
        folder = site.root / f"releases/{number}/own"
        App(folder.parent).write_code(code)
        folder.mkdir()
        (folder / "library.py").write_text(f"VERSION = {number}")
        (folder / "tool").write_text(f"#!/bin/sh\necho {number}")
        (folder / "tool").chmod(0o755)

    deploy(1)
    own = site.root / named / "own"
    start(app, site, inside=False, env={"PYTHONPATH": str(own), "PATH": f"{own}:{os.environ['PATH']}"})
    deploy(2)
    with mop.connect(app.config) as client:
        client.restart("w")
        assert [client.call(name, "versions") for name in ("idle", "w")] == [[1, 1], [2, 2]]
