import re

import pytest

from scripts import flag_tables
from tests.manual import PAGES, ROOT, page_id


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_every_link_leads_somewhere(page):
    broken = []
    for name, anchor in links(page):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


def test_the_index_lists_every_page():
    listed = {name for name, _ in links(ROOT / "docs/README.md")}
    assert {page.name for page in PAGES} - listed == {"README.md"}


def test_the_tables_of_flags_are_current():
    assert flag_tables.PAGE.read_text("utf-8") == flag_tables.page(), "run `python -m scripts.flag_tables`"
