import os
from datetime import UTC, timedelta

import pytest

import mop
from mop.config.application import load
from mop.config.file import ConfigError, read_state_dir
from mop.config.workers import OPTIONS
from mop.state.finding import OWN_LOCK, Owner, running_for
from mop.testing.thread_flag import ThreadFlag
from worker_runtime.api.context import Context
from worker_runtime.host.host import Host
from worker_runtime.units import parse_duration, parse_size

WORKER = '[workers.a]\ntarget = "app:run"\n'
CLEAN = f'name = "café"\n{WORKER}interval = "2s"\nsettings = {{ note = """one\ntwo""" }}\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "mop.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(str(path))

    return read


@pytest.fixture
def mistakes(read):
    def mistakes(content):
        with pytest.raises(ConfigError) as caught:
            read(content)
        return str(caught.value)

    return mistakes


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.rstrip(),
        CLEAN.replace(" = ", "\t=  ").replace('"2s"', '" 2 S "  ').replace("app:run", " app:run"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "save the file as UTF-8"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "save the file as UTF-8"),
        (CLEAN.encode("cp1252"), "line 1 is not UTF-8"),
        (WORKER.encode("utf-8-sig") + "# é".encode("cp1252"), "line 3 is not UTF-8"),
        (CLEAN.replace("\n", "\r"), "not CR alone"),
        (WORKER + "interval = 5s\n", "text needs quotes"),
        (WORKER + "interval = 5s", "text needs quotes"),
        (WORKER + "interval = “5s”\n", "straight quotes"),
        (WORKER + "interval\u00a0= 5\n", "no-break"),
        (WORKER + "interval = 0,5\n", "decimals with a point"),
        (WORKER + "interval: 5\n", "key = value"),
        (WORKER + "enabled = True\n", "lower case"),
        (f"```toml\n{WORKER}```\n", "Markdown"),
        (WORKER + WORKER, "appears twice"),
        ('state_dir = "C:\\Users\\me"\n' + WORKER, "backslash"),
        ("", "there are none"),
        ('[worker.a]\ntarget = "app:run"', "worker: unknown key; did you mean workers?"),
        ('[workers]\ntarget = "app:run"', "[workers.NAME]"),
        ('[[workers]]\ntarget = "app:run"', "[workers.NAME]"),
        ('[workers.a]\ntarget = "app.py"', '"app" or "app:Report"'),
        ('[workers.a]\ntarget = "jobs/app.py:run"', '"jobs.app:run"'),
        ('[workers.admin]\ntarget = "app:run"', "reserved"),
        ('[workers.mop]\ntarget = "app:run"', "reserved"),
        ('workers.w.target = "app:run"\nworkers."w.0".target = "app:run"', "also means replica 0 of w"),
        ("[workers.a]\ninterval = 1", "needs either target"),
        ("interval = 1\n" + WORKER, "belongs under a [workers.NAME] line"),
        (WORKER + 'log_level = "info"', "belongs at the top of the file"),
        (WORKER + "startPriority = 1", "did you mean start_priority?"),
        (WORKER + 'schedule = "@daily"', "did you mean cron or interval?"),
        (WORKER + 'cron = "@daily"\ninterval = 1', "both cron and interval"),
        (WORKER + 'cron = "0 0 30 2 *"', "workers.a.cron: '0 0 30 2 *' can never fire"),
        (WORKER + "replicas = -1", "workers.a.replicas: must be from 0"),
        (WORKER + "replicas = true", "a whole number"),
        (WORKER + "interval = nan", "no duration"),
        (WORKER + "max_memory = 512", "give a unit"),
        (WORKER + 'timezone = "Europe/Pariss"', "did you mean Europe/Paris?"),
        (WORKER + 'timezone = "new york"', "did you mean America/New_York?"),
        (WORKER + '[routes.r]\nsteps = ["a"]\ntimeout = 5', "routes.r.timeout: is set in the step's code"),
        (
            WORKER + 'settings = { a = ["${NO_SUCH}"] }',
            "workers.a.settings.a[0]: the variable NO_SUCH is not set",
        ),
        (WORKER + 'settings = { a = "${oops" }', "a literal ${ as $${"),
        (WORKER + "[health]\nthreshold = 0", "health.threshold: must be 1 or more"),
    ],
)
def test_a_mistake_gets_a_message_that_names_the_cause(mistakes, content, message):
    assert message in mistakes(content)


def test_no_zone_is_suggested_for_being_spelt_alike(mistakes):
    for name in ("PST", "WEST", "GMT+1", "Etc/GMT+15", "Asia/Bali", "Europe/Cordoba", "America/San_Diego"):
        assert "use a name such as America/Los_Angeles" in mistakes(f'{WORKER}timezone = "{name}"')


def test_every_misplaced_key_in_a_routes_steps_is_listed(mistakes):
    steps = '{ parallel = [{ step = "a", attempts = 3, timeout = "1m" }, { step = "b", mdoe = "sync" }] }'
    assert (
        mistakes(f"{WORKER}[routes.r]\nsteps = [{steps}]")
        .replace("routes.r.steps[0].parallel", "")
        .endswith(
            "has 3 mistakes:\n"
            "  [0].attempts: is set in the step's code, as in @mop.step(attempts=5)\n"
            """  [0].timeout: is set in the step's code, as in @mop.step(timeout="10m")\n"""
            "  [1].mdoe: unknown key; did you mean mode?"
        )
    )


def test_no_message_shows_a_setting(mistakes):
    assert "hunter2" not in mistakes(WORKER + "settings = { password = hunter2 }\n")
    assert "hunter2" not in mistakes(WORKER + 'settings = "hunter2"\nenv = { A = ["hunter2"] }\n')


def test_variables_give_options_their_type_and_leave_settings_as_text(read, monkeypatch):
    monkeypatch.setenv("COUNT", "3")
    monkeypatch.setenv("TRICKY", "${COUNT}")
    monkeypatch.setenv("EMPTY", "")
    worker = read(
        WORKER + 'replicas = "${COUNT}"\nenabled = "${ON:-false}"\ninterval = "${COUNT}"\n'
        'settings = { n = "${COUNT}", literal = "$${COUNT}", once = "${TRICKY}", '
        'e = "${EMPTY:-x}", d = "$5" }'
    ).workers["a"]
    assert worker.options == {"replicas": 3, "enabled": False, "interval": 3.0}
    assert worker.settings == {"n": "3", "literal": "${COUNT}", "once": "${COUNT}", "e": "x", "d": "$5"}


class Nightly(mop.Worker):
    cron, stop_priority, catch_up = "@daily", 2, timedelta(minutes=1)

    def do_work(self):
        pass


def test_a_schedule_in_the_file_overrides_both_in_the_class(read):
    worker = read(WORKER + "interval = 7\nstop_priority = 1").workers["a"]
    policy = worker.policy(Host(Context("a", 0, "", 0, ThreadFlag())).describe(Nightly, list(OPTIONS)), UTC)
    assert (policy.cron, policy.interval, policy.stop_priority, policy.catch_up) == (None, 7, 1, 60)


def test_the_state_folder_is_the_files_then_the_variables_then_beside_the_file(read, tmp_path, monkeypatch):
    assert read(WORKER).state_dir == str(tmp_path / ".mop")
    monkeypatch.setenv("MOP_STATE_DIR", str(tmp_path / "elsewhere"))
    assert read(WORKER).state_dir == str(tmp_path / "elsewhere")
    assert read('state_dir = "data"\n' + WORKER).state_dir == str(tmp_path / "data")
    assert read_state_dir(str(tmp_path / "mop.toml")).path == str(tmp_path / "data")


def test_auto_replicas_follow_the_cpus_allowed(read):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert read(WORKER + 'replicas = "auto"').workers["a"].options["replicas"] == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("1m30s", 90), ("5 min", 300), ("2H", 7200), ("1.5", 1.5), (0, 0), ("1h 30m", 5400)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "5 months", "-1s", "1m30", "1,5s", "s", True, float("inf")])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="no duration"):
        parse_duration(text)


def test_sizes():
    assert [parse_size(text) for text in ("512MiB", "1.5 GB", "2g", 7)] == [
        512 * 2**20,
        1_500_000_000,
        2**31,
        7,
    ]


def test_commands_read_state_dir_as_a_run_does(tmp_path):
    config = tmp_path / "mop.toml"
    config.write_text('state_dir = " data "')
    assert read_state_dir(str(config)).path == str(tmp_path / "data")
    config.write_text('state_dir = "a\\u0000b"')
    with pytest.raises(ConfigError, match=r"state_dir: .* NUL"):
        read_state_dir(str(config))


def test_only_the_built_in_servers_can_clash_over_an_address(mistakes):
    both = '[admin]\nlisten = "127.0.0.1:8000"\n[http]\napp = "app:app"\n'
    assert "http.listen: is the same as admin.listen" in mistakes(both)
    assert "listen" not in mistakes('[workers.http]\ntarget = "app:run"').partition(": ")[2]


def test_a_file_that_cannot_be_read_leads_only_to_the_folder_that_was_run_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MOP_STATE_DIR", raising=False)
    folder = tmp_path / ".mop"
    folder.mkdir()
    (folder / OWN_LOCK).write_bytes(b"1\n" + Owner(str(tmp_path / "prod.toml"), str(folder)).as_bytes())
    (tmp_path / "staging").mkdir()
    for name in ("prod.toml", "staging.toml"):
        (tmp_path / name).write_text("oops [")
    assert running_for("prod.toml") == str(folder)
    for other in ("stagign.toml", "staging.toml", "staging", "mop.toml"):
        with pytest.raises(ConfigError, match=other):
            running_for(other)
    monkeypatch.setenv("MOP_STATE_DIR", str(folder))
    assert running_for("mop.toml") == str(folder)
    with pytest.raises(ConfigError, match="no such file"):
        running_for("stagign.toml")
