"""Real installs, dependencies included, so these need a package index."""

import json
import os
import re
import subprocess
import sys
import venv

import pytest
from support import free_port, need, need_program, until

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(checkout, scratch):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", scratch, checkout, cwd=scratch)
    (built,) = scratch.glob("mop_supervisor-*-py3-none-any.whl")
    return built


def git_url(checkout, scratch):
    """This installs the last commit, not the working tree."""
    need_program("git")
    need((checkout / ".git").exists(), "a git checkout")
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_mop_runs_what_init_writes(source, checkout, app, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    python, mop = environment / "bin/python", environment / "bin/mop"
    run(*PIP, "--python", python, "install", "--no-compile", source(checkout, tmp_path), cwd=tmp_path)
    home = run(python, "-c", "import mop; print(mop.__path__[0], end='')", cwd=app.folder)
    assert home.startswith(str(environment))
    assert "py.typed" in os.listdir(home)

    run(mop, "init", cwd=app.folder)
    config, changed = re.subn(r"127\.0\.0\.1:\d+", f"127.0.0.1:{free_port()}", app.config.read_text())
    assert changed == 1
    app.config.write_text(config)
    assert "mop.toml is fine" in run(mop, "check", cwd=app.folder)

    app.launch([mop, "run"])
    until(lambda: "application_running" in app.text and "[hello.0] hello" in app.text, "the first cycle")
    assert run(mop, "health", cwd=app.folder) == "healthy\n"
    run(mop, "shutdown", cwd=app.folder)

    assert app.wait() == 0
    assert "[counter.0] stopping at" in app.text


def test_the_dockerfiles_install_entry_and_health_commands_work(checkout, app, tmp_path):
    page = (checkout / "docs/deployment.md").read_text()
    install, entry, health = (
        re.search(pattern, page, re.MULTILINE)[1]
        for pattern in (r"^RUN (pip .*)", r"^ENTRYPOINT (.*)", r"^HEALTHCHECK .* CMD (.*)")
    )
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    (app.folder / "wheels").mkdir()
    wheel(checkout, app.folder / "wheels")
    app.write('workers.w.target = "app:Traced"', "")
    image = ["env", f"PATH={tmp_path}/venv/bin:/usr/bin:/bin", f"MOP_STATE_DIR={tmp_path}/state"]
    run(*image, "sh", "-c", install, cwd=app.folder)

    app.launch(image + json.loads(entry)).wait_for_event("application_running")
    assert run(*image, *json.loads(health), cwd=app.folder) == "healthy\n"
    assert app.stop() == 0
    assert app.marks("stop")
    assert (tmp_path / "state/state.db").exists()
