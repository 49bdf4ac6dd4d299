import re
import shutil

from support import PATIENCE


def test_the_demo_explains_its_deadlock_and_ends_in_order(checkout, app):
    leftovers = shutil.ignore_patterns(".mop", "__pycache__")
    shutil.copytree(checkout / "docs/examples/census", app.folder, ignore=leftovers, dirs_exist_ok=True)

    assert app.launch().process.wait(2 * PATIENCE) == 0

    rest = text = app.text
    for expected in (
        "[longest.0] worker_auto_restart: timeout: do_work ran for longer than 2s",
        "in announce_record",
        "with self.lock:",
        "[longest.0] worker_restarted",
        "application_draining: a shutdown was requested",
        "[parser.0] worker_stopped",
        "[report.0] census of",
        "application_shutdown",
    ):
        _, found, rest = rest.partition(expected)
        assert found, f"{expected!r} is missing, or out of order"
    assert text.count("worker_auto_restart") == 1
    assert "Traceback" not in text
    assert re.search(r"\[report\.0\] \d+ of \d+ files", text)
    parsed = [int(count) for count in re.findall(r"\[parser\.[01]\] parsed (\d+) files", text)]
    assert len(parsed) == 2 and all(parsed)
    assert f"census of {sum(parsed)} files" in text
    assert re.search(r"\[longest\.0\] the longest function so far is \w+ in \S+\.py, at \d+ lines", text)
