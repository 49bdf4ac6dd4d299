import contextlib
import os
import signal
import socket
import subprocess

import psutil
import pytest
from support import PATIENCE, free_port, need_namespaces, until
from support.app import AS_NOBODY, MOP, NOBODY

ONE = '[workers.w]\ntarget = "app:W"\ninterval = "1h"\n'
AS_PID_1 = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def namespaces():
    need_namespaces()


def test_p4_as_pid_1_orphans_are_reaped_and_none_passes_for_a_worker(app, namespaces):
    code = """
    def W():
        subprocess.run("for n in $(seq 500); do (sh -c 'exit 3' &); done", shell=True)
        mark("orphaned")
    """
    app.start(ONE, code, command=AS_PID_1 + MOP).wait_for_marks("orphaned")
    parent = psutil.Process(app.process.pid).children()[0]
    assert app.status()["pid"] == 1
    # As `docker exec` would, whose orphans come to PID 1 itself.
    subprocess.run(
        ["nsenter", "-t", str(parent.pid), "-p", "sh", "-c", "for n in $(seq 50); do (false &); done"],
        check=True,
    )
    until(lambda: len(parent.children(recursive=True)) == 3, "only the fork server, a keeper and a worker")
    assert app.worker("w")["restarts"] == 0
    parent.terminate()
    assert app.wait() == 0


# A private mount namespace in which everything is read-only but the state folder.
_CONFINE = """
set -e
mount --bind "$STATE" "$STATE"
for point in $(findmnt -rn -o TARGET | grep -v -e ^/proc -e "^$STATE"); do
    mount -o remount,bind,ro "$point" 2>/dev/null || test ! -w "$point"
done
exec "$@"
"""


def confined(state):
    return [
        "env",
        f"STATE={state}",
        f"MOP_STATE_DIR={state}",
        "unshare",
        "--mount",
        "sh",
        "-c",
        _CONFINE,
        "-",
        *AS_NOBODY,
        *MOP,
    ]


def test_an_ordinary_user_needs_nothing_writable_but_the_state_folder(app, namespaces):
    state = app.folder / "state"
    state.mkdir()
    os.chown(state, NOBODY, NOBODY)
    code = """
    def W():
        writable = [path for path in ("/", "/tmp", "/var/tmp", "/dev/shm", ".") if os.access(path, os.W_OK)]
        print(f"user {os.getuid()} can write {writable}")
    """
    config = f'state_dir = "state"\nadmin.listen = "127.0.0.1:{free_port()}"\n[workers.w]\ntarget = "app:W"\ncron = "* * * * * *"'
    app.start(config, code, command=confined(state))
    until(lambda: f"user {NOBODY} can write []" in app.messages("w"))
    os.kill(app.worker("w")["pid"], signal.SIGKILL)
    app.wait_for_restart("w")
    for command in ("check", "health", "shutdown"):
        assert subprocess.run([*confined(state), command], cwd=app.folder, timeout=PATIENCE).returncode == 0
    assert app.wait() == 0


def test_a_state_folder_on_a_read_only_root_gives_one_clear_line(app, namespaces):
    (app.folder / "elsewhere").mkdir()
    app.write('state_dir = ".mop"\n' + ONE, "def W(): pass").launch(confined(app.folder / "elsewhere"))
    assert app.wait() == 1
    (line,) = app.text.splitlines()
    assert "cannot use the state folder" in line
    assert "Read-only file system" in line


def test_a_state_folder_that_cannot_be_made_gives_one_clear_line(app):
    assert app.write('state_dir = "app.py/state"\n' + ONE, "def W(): pass").launch().wait() == 1
    (line,) = app.text.splitlines()
    assert "cannot use the state folder" in line


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_ready_watchdog_and_stopping(app, abstract):
    name = f"@mop-test-{os.getpid()}" if abstract else "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, contextlib.chdir(app.folder):
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(PATIENCE)
        code = "class W(mop.Worker):\n    def start(self): mark('start', env='NOTIFY_SOCKET' in os.environ); wait_for('go')"
        app.write('workers.w.target = "app:W"', code).launch(
            env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "300000"}
        )
        assert not app.wait_for_marks("start")[0]["env"]
        assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        app.open("go")
        until(lambda: systemd.recv(100) == b"READY=1")
        assert app.status()["state"] == "RUNNING"
        app.process.terminate()
        until(lambda: systemd.recv(100) == b"STOPPING=1")
    assert app.wait() == 0
