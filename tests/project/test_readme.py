import re
import signal

from support import until
from support.app import MOP


def first_block(text, language):
    return re.search(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]


def steady(line):
    """Without what differs from run to run: the time, pids, durations and the folder."""
    line = re.sub(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d ", "TIME ", line)
    line = re.sub(r"pid \d+|in [\d.]+m?s$", "NUMBER", line)
    return re.sub(r"/.*/hello/", "FOLDER/", line)


def test_the_smallest_application_gives_the_output_shown(checkout, make_app):
    readme, app = (checkout / "README.md").read_text(), make_app("hello")
    for language in ("python", "toml"):
        source = first_block(readme, language)
        (app.folder / source.splitlines()[0].removeprefix("# ")).write_text(source)
    prompt, *shown = first_block(readme, "console").splitlines()
    assert prompt == "$ mop run"

    app.launch([*MOP, "run"])
    until(lambda: app.text.count("\n") >= len(shown), "as many lines as the README shows")
    app.process.send_signal(signal.SIGINT)

    assert app.wait() == 0
    assert [steady(line) for line in app.text.splitlines()[: len(shown)]] == [steady(line) for line in shown]
