"""Reports in Chinese, and the catalogues behind them."""

import ast
import json
import re
import string
from pathlib import Path

import pytest

import nanwatch
from nanwatch.cli import main
from nanwatch.messages import en, language, localised, table, zh
from tests.corpora import faulty_losses

CHINESE = re.compile("[\u4e00-\u9fff]")
ENGLISH_WORDS = re.compile(r"\b(the|of|was|is|and|at|step|Next|Why)\b")
FAMILIES = {id.partition(".")[0] for id in en.SENTENCES if "." in id}


def fields_of(sentence):
    return {field for _, field, _, _ in string.Formatter().parse(sentence) if field}


def test_the_catalogues_have_the_same_sentences_and_fields():
    assert {id: fields_of(text) for id, text in zh.SENTENCES.items()} == {
        id: fields_of(text) for id, text in en.SENTENCES.items()
    }


def looks_like_an_id(text):
    if not re.fullmatch(r"\w+\.\w+", text) or text.endswith((".json", "_")):
        return False
    family, _, _ = text.partition(".")
    return family in FAMILIES


def name_of_function(call):
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return getattr(call.func, "id", None)


def ids_in(node):
    """List the ids that one node of the source uses: as a string, in `say(id)`, or in `explain(kind, id)`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and looks_like_an_id(node.value):
        return [node.value]
    if not isinstance(node, ast.Call):
        return []
    name = name_of_function(node)
    if name == "say" and isinstance(node.args[0], ast.Constant):
        return [node.args[0].value]
    if name == "explain" and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
        return [f"why.{node.args[1].value}", f"advice.{node.args[1].value}"]
    return []


def test_every_id_in_the_code_is_in_the_catalogue():
    used = set()
    for path in Path(nanwatch.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            used.update(ids_in(node))
    assert used - set(en.SENTENCES) == set()
    assert len(used) > 300
    assert {"why.outlier", "why.drawn"} <= used  # from the function `explain`, and from the method


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LANG": "zh_CN.UTF-8"}, "zh"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "C"}, "en"),
        ({"LANG": "zh_CN.GBK", "NANWATCH_LANG": "en"}, "en"),
        ({"LANG": "en_US", "NANWATCH_LANG": "ZH-cn "}, "zh"),
        ({"LANG": "de_DE"}, "en"),
    ],
)
def test_the_language_follows_the_variable_and_else_the_locale(variables, expected, monkeypatch):
    for name in ("NANWATCH_LANG", "LC_ALL", "LC_MESSAGES", "LANG"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert language() == expected


@pytest.mark.parametrize("function", [faulty_losses.log_of_a_saturated_sigmoid, faulty_losses.nan_in_a_target])
def test_what_is_read_is_chinese_and_what_programs_get_is_english(function, monkeypatch, capfd):
    monkeypatch.setenv("NANWATCH_LANG", "zh")
    with pytest.raises(nanwatch.NonFiniteError) as stop:
        faulty_losses.train(function, nanwatch.attach)
    printed = capfd.readouterr().err
    main(["report", "--html", "page.html"])
    post_mortem = capfd.readouterr().out
    page = re.sub("<style>.*</style>|<[^>]*>", " ", Path("page.html").read_text(encoding="utf-8"), flags=re.DOTALL)
    for text in (printed, post_mortem, page):
        own_words = text.replace("step == BAD_STEP", "")  # in the calling line, which is the user's text
        assert ("建议" in text, ENGLISH_WORDS.findall(own_words)) == (True, [])
    main(["report", "--json"])
    assert not CHINESE.search(str([json.loads(capfd.readouterr().out), stop.value, stop.value.fault]))


def test_a_sentence_that_an_earlier_release_worded_differently_keeps_its_english_and_is_translated(monkeypatch):
    stored = "x was already so when the watch began: it was built or loaded so."
    data = {"why": stored, "other": "gone", table.KEY: {stored: ["why.built_or_loaded", {"subject": "x"}]}}
    data[table.KEY]["gone"] = ["no.such_id", {}]
    read = table.with_sentences(data)
    monkeypatch.setenv("NANWATCH_LANG", "zh")
    assert read == {"why": stored, "other": "gone"}
    assert localised(read["why"]) == zh.SENTENCES["why.built_or_loaded"].format(subject="x")
    assert localised(read["other"]) == "gone"
