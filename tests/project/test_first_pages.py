"""The README's example and the tutorial, followed as a reader follows them."""

import re
import shlex
import subprocess

from support import PATIENCE, until
from support.app import MOP


def blocks(page):
    return re.findall(r"^```(python|toml|diff|console)\n(.*?)^```", page.read_text(), re.S | re.M)


def steady(text):
    """Without what differs between runs: times, pids, durations, the folder and which replica is first."""
    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d", "TIME", text)
    text = re.sub(r"\d\] worker_started|pid \d+|started, in [\d.]+m?s", "VARIES", text)
    text = re.sub(r"(?<=@@is_prime)\[[01]\]", "[N]", text)
    text = re.sub(
        r"(?m)^mop: parts are being retried.*\n", "", text
    )  # a wait tells of it only if it is in time
    text = re.sub(r"(?m)^ +[~^]+\n", "", text)  # each Python underlines differently
    return re.sub(r"/[^\s\"]*/primes/", "FOLDER/", text).strip()


def save(app, language, block):
    """Its first line names the file."""
    heading, *lines = block.splitlines(keepends=True)
    file = app.folder / heading.removeprefix("# ").strip()
    if language == "diff":
        before, after = ("".join(line[1:] for line in lines if line[0] in marks) for marks in (" -", " +"))
        assert file.read_text().count(before) == 1
        block = file.read_text().replace(before, after)
    file.write_text(block)


def start(app):
    app.launch([*MOP, "run"], config=False)
    until(lambda: "application_running" in app.text, "the start")
    return app.text


def output_of(app, command):
    program, *arguments = shlex.split(command)
    assert program == "mop"
    if arguments == ["run"]:
        return start(app)
    if arguments[0] == "signal":
        until(lambda: app.status()["steps"]["is_prime"]["running"] == 2, "both replicas to be at work")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([*MOP, *arguments], cwd=app.folder, timeout=4 * PATIENCE, **output).stdout


def follow(app, language, block):
    if language != "console":
        save(app, language, block)
        return
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        printed = steady("".join(output_of(app, command) for command in line.split(" && ")))
        shown, is_cut, _ = steady(shown).partition("\n...")
        assert (printed[: len(shown)] if is_cut else printed) == shown


def test_the_readmes_example_prints_what_it_shows(checkout, app):
    *files, session = blocks(checkout / "README.md")
    for file in files:
        save(app, *file)
    start(app)

    follow(app, *session)
    assert app.stop() == 0


def test_the_tutorial_prints_what_it_shows(checkout, make_app):
    app = make_app("primes")
    for block in blocks(checkout / "docs/tutorial.md"):
        follow(app, *block)
    assert app.wait() == 0
