"""What the manual names is there: links, targets of the Makefile, and the keys of job files."""

import re

import pytest
import yaml

from feedline_server.spec.base import parse
from feedline_server.spec.job import JobSpec
from tests.manual.pages import PAGES, ROOT, blocks, name_of


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_page_is_in_the_index_and_in_the_sites_navigation():
    docs = ROOT / "docs"
    pages = set(docs.rglob("*.md"))
    navigation = re.findall(r"[\w/]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert pages - {docs / name for name in navigation} == set()
    assert pages - {target for target, _ in links(docs / "index.md")} == {docs / "index.md"}


def test_the_make_commands_are_targets_of_the_makefile():
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = {
        page.name: set(re.findall(r"(?:^|`)make (\w+)", page.read_text(), re.MULTILINE))
        for page in PAGES
    }
    assert set().union(*named.values()) <= set(targets)
    assert {"demo", "test"} <= named["README.md"]


def test_every_job_file_in_the_manual_is_valid():
    shown = [yaml.safe_load(b.code) for page in PAGES for b in blocks(page) if b.language == "yaml"]
    jobs = [keys for keys in shown if "sources" in keys]
    assert len(jobs) > 3
    for keys in jobs:
        rows = {} if "buckets" in keys else {"batch_size": 8}
        parse(JobSpec, {"name": "shown", **rows, **keys})
