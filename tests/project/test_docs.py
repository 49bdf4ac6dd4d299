import re

import pytest

from mop.config import application
from mop.config.built_in import BUILT_IN_READERS
from mop.config.tables import Reader


@pytest.fixture
def pages(checkout):
    return {path: path.read_text() for path in sorted((checkout / "docs").glob("*.md"))}


@pytest.fixture
def accepted_keys(tmp_path, monkeypatch):
    """Learnt from the reader, as it goes through a file that has every kind of table."""
    keys, read_table = set(), Reader.table

    def record(self, path, table, parsers, *more):
        keys.update(parsers)
        return read_table(self, path, table, parsers, *more)

    monkeypatch.setattr(Reader, "table", record)
    document = {name: {} for name in ("bus", "broker", *BUILT_IN_READERS)}
    document["routes"] = {"ingest": {"steps": ["parse"]}}
    document["workers"] = {"program": {"command": ["true"], "probe": {"command": ["true"]}}}
    application.from_document(document, str(tmp_path / "mop.toml"))
    assert {"state_dir", "threshold", "listen", "max_cycles", "tcp", "url", "retention", "mode"} <= keys
    return keys


def test_every_key_of_the_configuration_is_documented(pages, accepted_keys):
    in_backticks = set(re.findall(r"`\[?(\w+)(?:\.NAME)?\]?`", "\n".join(pages.values())))
    assert sorted(accepted_keys - in_backticks) == []


def test_the_readme_lists_every_page(checkout, pages):
    readme = (checkout / "README.md").read_text()
    assert pages
    assert [path.name for path in pages if f"(docs/{path.name})" not in readme] == []


def test_every_link_leads_somewhere(checkout, pages):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [checkout / "README.md", *pages]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
