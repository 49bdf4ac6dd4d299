"""What holds for all the formats."""

import re
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mop.config import application
from mop.config.tables import Reader
from mop.config.workers import RESERVED_NAMES
from mop.importing import convert, writer
from mop.importing.model import Application, Worker

FILES = {
    "app/supervisord.conf": '; ours\n[program:admin]\ncommand = sh -c "sleep 9"\nenvironment = A=1,\n  TOKEN="hunter2"\n'
    "stdout_logfile = %(here)s/admin.log\nstartretries = 5\n[program:web.0]\ncommand = sleep 9\ndirectory = app\n",
    "app/Procfile": "# ours\nweb: sleep $PORT\nmop: sleep 9\nrelease: true\n",
    "app/crontab": '# ours\nKEY = "hunter2"\n*/5 * * * * /opt/web.sh hunter2 >> log\n',
}


def test_files_of_all_kinds_make_one_valid_application(imported, tmp_path):
    result = imported(FILES, *FILES, "-o", "deploy/mop.toml")
    assert list(application.load("deploy/mop.toml").workers) == [
        "admin-2",
        "web-0",
        "web",
        "mop-2",
        "release",
        "web-2",
    ]
    workers = result.workers
    assert [one.get("start_priority") for one in workers.values()] == [10, 10, 30, 30, 20, 30]
    assert [one["directory"] for one in workers.values()] == ["..", *["../app"] * 4, "${HOME}"]
    assert workers["admin-2"]["log_file"] == "../app/admin.log"

    assert "hunter2" not in result.notes and "admin-2: renamed" in result.notes
    comments = " ".join(re.findall(r"(?m)^# +(.*)", result.text))
    for note in re.findall(r"(?m)^- (.*)", result.notes):
        assert note.partition(": ")[2] in comments


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace("\n", " \t\n").replace(" = ", "\t=\t").replace(": ", ":\t"),
    ],
)
def test_a_file_saved_another_way_gives_the_same(imported, save):
    clean = imported(FILES, *FILES).text
    assert imported({name: save(text).encode() for name, text in FILES.items()}, *FILES).text == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("web: x".encode("utf-16"), "save the file as UTF-8"),
        ("web: x\n".encode("utf-8-sig") + "# é".encode("cp1252"), "line 2 is not UTF-8"),
        ("web: x".encode("utf-16-le"), "save it as UTF-8"),
        pytest.param(b"#" * 2**20 + b"\n", "limit of 1 MiB", id="huge"),
        (b"\nhello there", "line 2: expected supervisord's [section]"),
        ("# a\u00a0b\nweb: x '\u00a0'\njobs: a\u00a0b".encode(), "line 3: it has a no-break"),
        pytest.param(b"web: " + b"a" * 10_000, "lines of 10,000 characters", id="wide"),
        (b"# nothing", "no program to import"),
        (b"[program:p]\ncommand=x $%(ENV_A)s", "a $ right before a variable"),
    ],
)
def test_what_cannot_be_imported_writes_nothing(imported, tmp_path, content, cause):
    assert cause in imported({"input": content}, "input", "-o", "mop.toml", refused=True)
    assert not (tmp_path / "mop.toml").exists()


def test_nothing_is_overwritten_or_made_more_readable(imported, tmp_path):
    assert "would be overwritten" in imported({"P": "web: x"}, "P", "-o", "P", refused=True)
    assert (tmp_path / "P").read_text() == "web: x"
    (tmp_path / "P").chmod(0o600)
    imported({}, "P", "-o", "mop.toml")
    assert stat.S_IMODE((tmp_path / "mop.toml").stat().st_mode) == 0o600


@settings(max_examples=60)
@given(st.text(st.sampled_from("a \"'\\\n\r\t\x1b\x7f\x85\u2028#[]=.${}é😀"), min_size=1))
@example("x\n[workers.other]\n")
@example("$${A}${")
def test_text_stays_text(text):
    worker = Worker(text, text, ["x y", text], env={text: text}, notes=[text])
    document = tomllib.loads(writer.write(Application([worker], [text])))
    written = document["workers"][text]["command"][1]
    assert document == {"workers": {text: {"command": ["x y", written], "env": {text: written}}}}
    assert Reader(".").table("", {"key": written}, {"key": str}) == {"key": text}


def test_every_reserved_name_is_known():
    assert set(convert.RESERVED) == {*RESERVED_NAMES, "mop"}


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_it_works_off_linux(imported, system):
    expected = imported(FILES, *FILES).text
    disguise = Path(__file__).parents[1] / "portability/programs/disguise.py"
    command = [sys.executable, disguise, system, "mop", "import", *FILES]
    assert subprocess.check_output(command, text=True) == expected


def test_a_cron_daemon_is_left_out_beside_its_crontab(imported):
    programs = "[program:cron]\ncommand=/usr/sbin/cron -f\n[program:web]\ncommand=python cron\n"
    files = {"supervisord.conf": programs, "crontab": "0 3 * * * ./backup.sh\n"}
    both = imported(files, *files)
    assert (list(both.workers), "would run twice" in both.notes) == (["web", "backup"], True)
    alone = imported(files)
    assert (list(alone.workers), "Import its crontab too" in alone.notes) == (["cron", "web"], True)
