import textwrap
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from mop.cli.commands import cli


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes the files and imports the first, or those in `arguments`. Unless `refused`, that must work."""
    monkeypatch.chdir(tmp_path)

    def run(files, *arguments, refused=False):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        done = CliRunner().invoke(cli, ["import", *(arguments or list(files)[:1])], catch_exceptions=False)
        if refused:
            assert (done.exit_code, done.stdout) == (2, "")
            return done.stderr
        assert done.exit_code == 0, done.stderr
        text = Path(arguments[arguments.index("-o") + 1]).read_text() if "-o" in arguments else done.stdout
        document = tomllib.loads(text)
        return SimpleNamespace(text=text, document=document, workers=document["workers"], notes=done.stderr)

    return run
