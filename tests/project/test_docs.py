"""The manual covers the public names, and its links lead somewhere."""

import dataclasses
import inspect
import re

import pytest

import nanwatch
from nanwatch import cli
from nanwatch.diagnose.cause.explanation import CauseKind
from nanwatch.options import TEXT_OPTIONS
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")  # its groups are the file and the anchor


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def public_names_and_fields():
    """List the names that nanwatch exports, and the fields of the dataclasses among them."""
    names = list(nanwatch.__all__)
    for name in nanwatch.__all__:
        exported = getattr(nanwatch, name)
        if dataclasses.is_dataclass(exported):
            names += [field.name for field in dataclasses.fields(exported)]
    return names


def anchors_in(page):
    """List the anchors that GitHub makes of a page's headings."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE):
        words = re.sub(r"[^\w -]", "", heading.lower())
        anchors.append(words.replace(" ", "-"))
    return anchors


def test_every_public_name_and_field_is_described():
    reference = read_page("reference.md")
    missing = [name for name in public_names_and_fields() if not re.search(rf"(`|## ){name}\b", reference)]
    assert missing == []


def test_every_keyword_of_attach_has_a_row():
    page = read_page("attach.md")
    keywords = inspect.signature(nanwatch.attach).parameters
    missing = [name for name in keywords if f"| `{name}` |" not in page]
    assert missing == []


def test_every_kind_of_cause_has_a_section_with_its_fix():
    kinds = re.findall(r"^### .*: `(\w+)`$", read_page("it-stopped.md"), re.MULTILINE)
    assert sorted(kinds) == sorted(kind.value for kind in CauseKind)


def test_every_option_that_has_a_flag_has_help():
    assert [name for name, declaration in TEXT_OPTIONS.items() if not declaration.flag_help] == []


@pytest.mark.parametrize("command", list(cli._COMMANDS))
def test_the_synopsis_of_a_command_has_the_flags_of_its_help(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    in_help = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    synopsis = re.search(rf"^    nanwatch {command} .*(\n {{5,}}.*)*", read_page("commands.md"), re.MULTILINE)
    assert set(re.findall(r"--[\w-]+", synopsis.group())) == in_help - {"--json"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in LOCAL_LINK.findall(page.read_text("utf-8")):
        if file:
            target = page.parent / file
        else:
            target = page
        assert target.exists()
        if anchor:
            assert anchor in anchors_in(target)


def test_the_files_that_the_guide_for_contributors_names_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.(?:py|md|h|cu|sh)))`", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "nanwatch" / path).exists()]
    assert (missing, len(paths) > 50) == ([], True)
