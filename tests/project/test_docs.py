import importlib
import re

import pytest

from mop.builtins.admin import api
from mop.cli.commands import cli
from mop.config import application
from mop.config.built_in import BUILT_IN_READERS
from mop.config.tables import Reader
from mop.events.event import Logged, name_of
from worker_runtime.route import ITEM_KEYS


@pytest.fixture
def pages(checkout):
    return {path: path.read_text() for path in sorted((checkout / "docs").glob("*.md"))}


@pytest.fixture
def accepted_keys(tmp_path, monkeypatch):
    """Learnt from the reader, as it goes through a file that has every kind of table."""
    keys, read_table = set(ITEM_KEYS), Reader.table

    def record(self, path, table, parsers, *more):
        keys.update(parsers)
        return read_table(self, path, table, parsers, *more)

    monkeypatch.setattr(Reader, "table", record)
    document = {name: {} for name in ("bus", "broker", *BUILT_IN_READERS)}
    document["http"] = {"app": "web:api"}
    document["scripts"] = {"path": "."}
    document["routes"] = {"ingest": {"steps": ["parse"]}}
    document["workers"] = {"program": {"command": ["true"], "probe": {"command": ["true"]}}}
    application.from_document(document, str(tmp_path / "mop.toml"))
    assert {"state_dir", "threshold", "listen", "max_cycles", "tcp", "url", "retention", "mode"} <= keys
    assert {"public_metrics", "app", "sandbox"} <= keys
    return keys


def test_every_key_of_the_configuration_is_documented(pages, accepted_keys):
    in_backticks = set(re.findall(r"`\[?(\w+)(?:\.NAME)?\]?`", "\n".join(pages.values())))
    assert sorted(accepted_keys - in_backticks) == []


def test_every_command_and_option_is_documented(checkout):
    def commands(group, prefix):
        for name, command in group.commands.items():
            yield f"{prefix} {name}", command
            if hasattr(command, "commands"):
                yield from commands(command, f"{prefix} {name}")

    text = (checkout / "docs/command-line.md").read_text()
    for name, command in commands(cli, "mop"):
        usages = " ".join(re.findall(rf"`({name}\b[^`]*)`", text))
        assert usages, f"{name} is missing"
        for option in command.params:
            if option.param_type_name == "option" and option.name != "config":
                assert any(flag in usages for flag in option.opts), f"{name} {option.opts[0]} is missing"


def logged_events(kind=Logged):
    for one in kind.__subclasses__():
        yield from logged_events(one) if one.__subclasses__() else [name_of(one)]


def test_the_table_of_log_events_is_that_of_the_source(checkout):
    importlib.import_module("mop.parent.main")
    logged = set(logged_events())

    table = (checkout / "docs/logs.md").read_text().partition("## Events")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == logged


def test_every_path_of_the_admin_server_is_documented(checkout):
    page = (checkout / "docs/admin.md").read_text()
    documented = set(re.findall(r"`(?:POST )?(/[\w/]*)", page))
    served = {
        re.sub(r"{(\w+)}", lambda it: it[1].upper(), route.path) for route in api.application(None).routes
    }
    assert sorted(served - documented) == []


def test_the_readme_lists_every_page(checkout, pages):
    readme = (checkout / "README.md").read_text()
    assert pages
    assert [path.name for path in pages if f"(docs/{path.name})" not in readme] == []


def test_every_link_leads_somewhere(checkout, pages):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [checkout / "README.md", checkout / "CHANGELOG.md", *pages]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
