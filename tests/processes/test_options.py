import os
import resource
import signal

import psutil
import pytest
from support import until

from worker_runtime.system.linux import allowed_cpus

ONE = '[workers.w]\ntarget = "app:W"\n'


def test_p7_replicas_draw_different_random_numbers(app):
    code = "import random, numpy.random\ndef W(): mark('drawn', numbers=[random.random(), numpy.random.random()])"
    app.start('preload = ["random", "numpy.random"]\n' + ONE + 'replicas = 4\ninterval = "1h"', code)
    assert len({number for mark in app.wait_for_marks("drawn", 4) for number in mark["numbers"]}) == 8


@pytest.mark.parametrize(("method", "imports"), [("forkserver", 1), ("spawn", 3)])
def test_preload_under_each_start_method_and_never_with_env(app, method, imports):
    (app.folder / "heavy.py").write_text("import kit\nkit.mark('heavy')")
    code = (
        "LEVEL = os.environ.get('LEVEL')\ndef W(): mark('cycle', heavy='heavy' in sys.modules, level=LEVEL)"
    )
    config = f'start_method = "{method}"\npreload = ["heavy"]\n{ONE}replicas = 2\ninterval = "1h"\n'
    app.start(config + '[workers.own]\ntarget = "app:W"\nenv = { LEVEL = 3 }', code).wait_for_marks(
        "cycle", 3
    )
    os.kill(app.worker("w")["pid"], signal.SIGKILL)
    seen = {(mark["worker"], mark["heavy"], mark["level"]) for mark in app.wait_for_marks("cycle", 4)}
    assert seen == {("w", True, None), ("own", False, "3")}
    assert len(app.marks("heavy")) == imports
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "preload 'heavy' failed: ModuleNotFoundError"),
        ("1 / 0", "preload 'heavy' failed: ZeroDivisionError"),
        ("import os; os._exit(9)", "the fork server exited with code 9"),
        ("import time; time.sleep(600)", "import ran for longer than 2s"),
    ],
)
def test_a_preload_that_fails_fails_the_start_and_says_so(app, source, message):
    (app.folder / "heavy.py").write_text(source)
    assert app.write('preload = ["heavy"]\n' + ONE + "start_timeout = 2", "W = Traced").launch().wait() == 1
    assert message in app.text


def test_p13_a_worker_past_max_memory_is_replaced_between_cycles_alone(app):
    code = """
    class W(Traced):
        interval, max_memory, critical, max_restarts = 0, "90MiB", True, 0
        kept = []
        def do_work(self):
            mark("began"); self.kept.append(b"x" * 20_000_000); mark("ended")
    """
    app.start(ONE + '[workers.other]\ntarget = "mop:Worker"', code)
    worker = app.wait_for_worker("w", lambda it: it["restarts"] >= 3 and it["healthy"])
    assert worker["last_restart"]["reason"] == "recycled"
    assert "over max_memory of 90 MiB" in worker["last_restart"]["detail"]
    assert app.worker("other")["restarts"] == 0
    assert app.stop() == 0
    assert len(app.marks("began")) == len(app.marks("ended"))
    assert len(app.marks("initialize")) == len(app.marks("stop"))


def test_max_cycles_replaces_the_process_and_keeps_the_interval(app):
    app.start(ONE + "max_cycles = 2\ninterval = 0.3", "def W(): mark('cycle')")
    a, b, c, d = app.wait_for_marks("cycle", 4)[:4]
    assert a["pid"] == b["pid"] != c["pid"] == d["pid"]
    assert c["at"] - b["at"] >= 0.29


def descriptors_and_memory(app):
    parent = psutil.Process(app.process.pid)
    return parent.num_fds(), parent.memory_info().rss


def test_p10_a_thousand_restarts_leave_descriptors_and_memory_level(app):
    app.start(ONE + "max_cycles = 1\ninterval = 0\nreplicas = 2", "def W(): wait_for('go')")
    figures = []
    for restarts in (100, 1100):
        app.open("go")
        until(
            lambda n=restarts: sum(it["restarts"] for it in app.replicas("w")) >= n, "restarts", timeout=240
        )
        app.close("go")
        until(
            lambda: all(
                (it["call"], (it["call_age_seconds"] or 0) > 0.3) == ("do_work", True)
                for it in app.replicas("w")
            )
        )
        figures.append(descriptors_and_memory(app))
    app.open("go")
    (descriptors, memory), (later_descriptors, later_memory) = figures
    assert later_descriptors <= descriptors + 4
    assert later_memory < memory + 2 * 2**20
    assert len(os.listdir(app.folder / ".mop/sockets")) < 12


def with_descriptor_limits(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_p10_a_low_soft_limit_is_raised_for_the_parent_alone(app):
    code = "import resource\ndef W(): mark('cycle', limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    app.start(ONE + 'replicas = 200\ninterval = "1h"', code, preexec_fn=with_descriptor_limits(256, 2100))
    assert {mark["limit"] for mark in app.wait_for_marks("cycle", 200)} == {256}
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("config", "code"), [("replicas = 200", "W = Traced"), ("", "class W(Traced): replicas = 200")]
)
def test_p10_a_low_hard_limit_is_named(app, config, code):
    assert app.write(ONE + config, code).launch(preexec_fn=with_descriptor_limits(256, 256)).wait() == 1
    assert "open files, but the hard limit is 256" in app.text
    assert not app.marks()


@pytest.mark.parametrize("env", [{}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}])
def test_p11_a_long_folder_with_spaces_and_accents_and_a_long_name(make_app, env):
    app, name = make_app("déjà vu " * 18 + "folder"), "wörker-" + "x" * 150
    app.start(
        f'[workers."{name}"]\ntarget = "app:W"', "def W(): print('é'); mop.current().wait(600)", env=env
    )
    until(lambda: app.messages(name) == ["é"])
    assert app.cli("status", env=env).returncode == 0
    assert "mop.current().wait(600)" in app.cli("stack", name).stdout
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "100000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        (
            "4:cpu,cpuacct:/app",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("0::/", {"cpu.max": "max 100000"}, len(os.sched_getaffinity(0))),
        (
            "1:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            len(os.sched_getaffinity(0)),
        ),
    ],
)
def test_auto_replicas_follow_the_cgroup_quota(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert allowed_cpus(str(tmp_path), str(tmp_path / "membership")) == expected


@pytest.mark.parametrize("preload", ["[]", '["multiprocess"]'])
def test_a_workers_own_multiprocess_is_whole(app, preload):
    code = "import multiprocess\ndef W():\n    with multiprocess.Pool(1) as pool: mark('mapped', found=pool.map(lambda n: n + 1, [1]))"
    assert app.start(f'preload = {preload}\n{ONE}interval = "1h"', code).wait_for_marks("mapped")[0][
        "found"
    ] == [2]


@pytest.mark.parametrize(
    "thread", ["", "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()"]
)
def test_a_preloaded_modules_fork_hook_runs_in_each_worker(app, thread):
    hook = "import os, threading, time\npids = []\nos.register_at_fork(after_in_child=lambda: pids.append(os.getpid()))\n"
    (app.folder / "heavy.py").write_text(hook + thread)
    app.start(f'preload = ["heavy"]\n{ONE}', "import heavy\ndef W(): mark('cycle', hooked=heavy.pids[-1])")
    (first,) = app.wait_for_marks("cycle")
    assert first["hooked"] == first["pid"]
    assert app.stop() == 0
