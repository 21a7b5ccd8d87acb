"""The manual covers the public names, and its links lead somewhere."""

import dataclasses
import inspect
import re

import pytest

import nanwatch
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_every_public_name_field_and_keyword_is_described():
    reference, attach = ((ROOT / "docs" / name).read_text("utf-8") for name in ("reference.md", "attach.md"))
    classes = [each for each in map(vars(nanwatch).get, nanwatch.__all__) if dataclasses.is_dataclass(each)]
    fields = [field.name for each in classes for field in dataclasses.fields(each)]
    assert [name for name in [*nanwatch.__all__, *fields] if not re.search(rf"(`|## ){name}\b", reference)] == []
    assert [name for name in inspect.signature(nanwatch.attach).parameters if f"| `{name}` |" not in attach] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
