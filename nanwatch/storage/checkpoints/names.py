"""Reads the name of one file or folder: which of its numbers count training, and which are settings or metrics."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

# The units that a name counts in, the most significant first. NUMBER is for `9.pdparams` and `checkpoint-900`.
EPOCH = "epoch"
STEP = "step"
NUMBER = "number"
UNITS = (EPOCH, STEP, NUMBER)


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_UNIT_OF_WORD = {
    **dict.fromkeys(_set_of("epoch ep 轮 轮次"), EPOCH),
    **dict.fromkeys(_set_of("step steps globalstep iter iters iteration iterations it update updates 步"), STEP),
    **dict.fromkeys(_set_of("checkpoint ckpt chkpt snapshot"), NUMBER),
}
_STEP_LETTERS = _set_of("b i")  # for "batch" and "iteration", right after an epoch
_MULTIPLES = {"k": 1000}
_SORTED_DIGITS = 20

# What a file holds, as opposed to which run or which step it is from.
STATE_WORDS = _set_of("optimizer optim opt master scheduler scaler")
_ROLE_WORDS = STATE_WORDS | _set_of("model state states dict weight weights params ema")
_NETWORK_WORDS = _set_of(
    "g d netg netd gen dis disc generator discriminator encoder decoder actor critic student teacher backbone head"
)
_OCCASION_WORDS = _set_of("best latest last final")
_RUN_WORDS = _set_of("run exp experiment trial")
_SETTING_WORDS = _RUN_WORDS | _set_of(
    "v ver version seed fold split job task stage phase of lr wd bs batchsize size dim hidden width depth layer layers"
    " heads len epochs dropout gpu gpus rank tp pp mp dp moe shard sharding worker part"
)
_METRIC_WORDS = _set_of(
    "loss acc accuracy top f auc ap map iou miou dice psnr ssim bleu ppl wer cer fid mse mae rmse error score metric"
    " reward val valid eval"
)

_TOKEN = re.compile(
    r"""
    (?P<date>
        (?:19|20)\d\d (?P<dash>[-_.]?) (?:0[1-9]|1[0-2]) (?P=dash) (?:0[1-9]|[12]\d|3[01])
        (?: [-_t ]? (?:[01]\d|2[0-3]) (?:[-_:.]?[0-5]\d){1,2} )? (?!\d)
        | 1[5-9]\d{8} (?:\d{3})? (?!\d)  # Unix time
    )
    | (?P<decimal> \d+ (?:\.\d+)? e-\d+ | \d+\.\d+ )
    | (?P<integer> \d+ )
    | (?P<word> [^\W\d_]+ )
    """,
    re.VERBOSE,
)
# A time of day, or a date without its year in front: `23-59-10`, `12-31_2359`, `12-31-2024`.
_SHORT_DATE = re.compile(
    r"""
    (?<![^\W_]) (?<!\d[-:.])
    [0-5]\d (?:[-:][0-5]\d)+ (?:-20\d\d)?
    (?: [_t ] (?:[01]\d|2[0-3]) (?:[-_:.]?[0-5]\d){0,2} )?
    (?![^\W_]) (?![-:.]\d)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CHINESE_ORDINAL = re.compile(r"第(\d+)([轮步])")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z][a-z]{2})")


class Counter(NamedTuple):
    """Holds a number that grows as training goes on."""

    unit: str
    value: float


class Name(NamedTuple):
    """Holds what a name says. The examples are from `best_resnet50_G_model_epoch_9_acc0.91`."""

    counters: tuple[Counter, ...] = ()  # epoch 9
    has_unit: bool = False  # whether a word such as "epoch" says that the number counts
    date: str = ""  # its digits
    words: tuple[str, ...] = ()  # "resnet": those that no other field explains
    settings: tuple[str, ...] = ()  # "50"
    metrics: tuple[str, ...] = ()  # "0.91"
    occasions: tuple[str, ...] = ()  # "best"
    networks: tuple[str, ...] = ()  # "g"
    roles: tuple[str, ...] = ()  # "model"

    @property
    def run(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the part that stays the same throughout a run."""
        return self.words, self.settings

    @property
    def marks(self) -> frozenset[object]:
        """Return its numbers, which all files of one checkpoint share."""
        marks: set[object] = {counter.value for counter in self.counters}
        for text in (*self.settings, *self.metrics, self.date):
            if text.isdecimal():
                marks.add(float(text))
            elif text:
                marks.add(text)
        return frozenset(marks)

    @property
    def is_only_roles(self) -> bool:
        """Tell whether it only says what is inside, as `model_state` does."""
        return not (self.marks or self.words or self.occasions or self.networks)

    @property
    def is_only_counters(self) -> bool:
        """Tell whether it says when and nothing else, as `epoch_5` does."""
        return self.has_unit and not self.words and not self.settings


class _Token(NamedTuple):
    """Holds one word or number of a name."""

    kind: str = ""  # "date", "decimal", "integer" or "word"
    text: str = ""
    is_joined: bool = False  # no separator comes before it


def _tokens(text: str) -> list[_Token]:
    tokens = []
    end = -1
    text = _CHINESE_ORDINAL.sub(r"_\2\1_", text)  # puts the unit before its number, as in `epoch9`
    text = _CAMEL_CASE.sub("_", text).lower()
    for match in _TOKEN.finditer(text):
        tokens.append(_Token(str(match.lastgroup), match[0], is_joined=match.start() == end))
        end = match.end()
    return tokens


class _Reader:
    """Gives each token of a name its meaning: first the numbers with a unit, then other numbers, then words."""

    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._counters: dict[int, Counter] = {}  # by the token's index
        self._fields: dict[int, str] = {}  # the field of Name that a token goes to, or "" for none

    def read(self) -> Name:
        numbers = [index for index, token in enumerate(self._tokens) if token.kind != "word"]
        for index in numbers:
            self._read_unit(index)
        has_unit = bool(self._counters)
        for index in numbers:
            if index not in self._counters:
                self._read_number(index, has_unit)
        for index, token in enumerate(self._tokens):
            if token.kind == "word" and index not in self._fields:
                self._fields[index] = self._field_of_word(index)
        return Name(
            counters=tuple(self._counters[index] for index in sorted(self._counters)),
            has_unit=has_unit,
            date=re.sub(r"\D", "", "".join(self._texts("date"))),
            words=self._texts("words"),
            settings=self._texts("settings"),
            metrics=self._texts("metrics"),
            occasions=self._texts("occasions"),
            networks=self._texts("networks"),
            roles=self._texts("roles"),
        )

    def _texts(self, field: str) -> tuple[str, ...]:
        return tuple(token.text for index, token in enumerate(self._tokens) if self._fields.get(index) == field)

    def _at(self, index: int) -> _Token:
        """Return the token at an index, or an empty one beyond either end."""
        if 0 <= index < len(self._tokens):
            return self._tokens[index]
        return _Token()

    def _count(self, index: int, unit: str) -> None:
        """Take a number as a counter, together with a multiple after it, as in `10k`."""
        value = float(self._at(index).text)
        after = self._at(index + 1)
        if after.is_joined and after.text in _MULTIPLES:
            value *= _MULTIPLES[after.text]
            self._fields[index + 1] = ""
        self._counters[index] = Counter(unit, value)

    def _read_unit(self, index: int) -> None:
        """Count the number if a word beside it gives its unit, as in `epoch_9` and `900steps`."""
        token = self._at(index)
        if token.kind == "date":
            return
        unit = self._unit_before(index)
        word_index = index - 1
        if unit is None:
            unit = self._unit_after(index)
            word_index = index + 1
        if unit is None or (token.kind == "decimal" and unit != EPOCH):
            return
        self._count(index, unit)
        self._fields[word_index] = ""

    def _unit_before(self, index: int) -> str | None:
        if index - 1 in self._fields:
            return None
        before = self._at(index - 1)
        has_epoch = any(counter.unit == EPOCH for counter in self._counters.values())
        if before.text == "e" and self._at(index).is_joined and not before.is_joined:
            return EPOCH
        if before.text in ("s", "batch") and has_epoch:  # without an epoch before it, "batch" gives a size
            return STEP
        if before.text in _STEP_LETTERS and has_epoch and index - 2 in self._counters:  # not `efficientnet_b4`
            return STEP
        return _UNIT_OF_WORD.get(before.text)

    def _unit_after(self, index: int) -> str | None:
        after = self._at(index + 1)
        if self._at(index).is_joined or self._at(index - 1).text in _SETTING_WORDS | _METRIC_WORDS:
            return None
        if self._at(index + 2).kind == "integer" and not after.is_joined:
            return None  # the word belongs to the next number
        return _UNIT_OF_WORD.get(after.text)

    def _read_number(self, index: int, has_unit: bool) -> None:
        """Take a number that has no unit as a date, a metric, a counter or a setting."""
        token = self._at(index)
        before = self._at(index - 1)
        if token.kind == "date":
            self._fields[index] = "date"
        elif self._is_metric(index):
            self._fields[index] = "metrics"
        elif self._stands_alone(index) and (not has_unit or index - 1 in self._counters):
            self._count(index, NUMBER)
        else:
            self._fields[index] = "settings"
        if before.text in _METRIC_WORDS:
            self._fields[index - 1] = ""

    def _is_metric(self, index: int) -> bool:
        token = self._at(index)
        before = self._at(index - 1)
        if before.text in _METRIC_WORDS:
            return True
        if before.kind == "integer" and self._fields.get(index - 1) == "metrics":  # top1_76, acc_0_91
            return True
        if token.kind != "decimal" or before.text in _SETTING_WORDS or self._at(index + 1).is_joined:
            return False
        return not token.is_joined or any(counter_index < index for counter_index in self._counters)

    def _stands_alone(self, index: int) -> bool:
        """Tell whether it is a whole number that belongs to no word, unlike those of `resnet50`, `7b` and `seed_1`."""
        token = self._at(index)
        before = self._at(index - 1)
        after = self._at(index + 1)
        if token.kind != "integer" or before.text in _SETTING_WORDS or before.text == "batch":
            return False
        if before.text == "0" and self._fields.get(index - 1) == "settings":  # lr_0_001
            return False
        if token.is_joined and before.text not in _ROLE_WORDS:
            return False
        return not after.is_joined or after.text in _MULTIPLES

    def _field_of_word(self, index: int) -> str:
        word = self._at(index).text
        if word in _OCCASION_WORDS:
            return "occasions"
        if word in _ROLE_WORDS:
            return "roles"
        if word in _UNIT_OF_WORD or word in _METRIC_WORDS or word == "global":
            return ""
        if self._at(index - 1).text in _RUN_WORDS:  # run_a
            return "settings"
        if word in _NETWORK_WORDS and not self._at(index).is_joined:
            return "networks"
        return "words"


@functools.lru_cache(maxsize=4096)
def read(text: str) -> Name:
    """Return what the name of a folder, or of a file without its suffix, says."""
    name = _Reader(text).read()
    if not _is_led_by_short_date(text, name):
        return name
    digits = re.sub(r"\D", "", "".join(_SHORT_DATE.findall(text)))
    rest = _Reader(_SHORT_DATE.sub("_", text)).read()
    if rest.counters:  # such a date starts again each day or year, so steps are compared only under the same one
        return rest._replace(settings=(*rest.settings, digits))
    return rest._replace(date=rest.date + digits)


def _is_led_by_short_date(text: str, name: Name) -> bool:
    """Tell whether the number that would order this name is part of a time, as the 23 of `model_23-59-10` is."""
    match = _SHORT_DATE.search(text)
    if match is None or not name.counters:
        return False
    if any(counter.unit != NUMBER for counter in name.counters):
        return False
    return not _Reader(text[: match.start()]).read().counters


def natural_order(text: str) -> list[str]:
    """Return a sort key under which `epoch_9` comes before `epoch_11`."""
    pieces = re.split(r"(\d+)", text)
    numbers = pieces[1::2]
    pieces[1::2] = [number.zfill(_SORTED_DIGITS) for number in numbers]
    return pieces
