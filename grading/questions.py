"""What the grader needs to know about a question."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import ascii_uppercase

from .markup import plain, tidy
from .numerals import with_digits
from .words import FILLER, words

_MAX_LENGTH = 4_000
_HINT = re.compile(r"^Hint:.*\n(?:Question:)?", re.MULTILINE)
_CHOICES_HEADING = re.compile(r"\b(?:Choices|Options):|选项:")
_OPTION_STYLES = [
    re.compile(pattern)
    for pattern in (r"(?<![A-Za-z])\(([A-Z])\)", r"(?<![A-Za-z(∠])([A-Z])[.):]", r"(?<!\S)\(?([a-z])\)")
]
_PRECISION = re.compile(
    r"""(?P<count>\d)[ -](?:decimal|d\.?p\b|digits?\ after)
      | nearest\ (?P<name>integer|whole|degree|tenth|hundredth|thousandth|cent\b)
      | 保留(?P<chinese>[一两二三\d])位小数
      | (?:精确到|nearest|accurate\ to)\ ?0\.(?P<step>0{0,8}1)""",
    re.VERBOSE,
)
_PLACES = {"tenth": 1, "hundredth": 2, "cent": 2, "thousandth": 3, "一": 1, "两": 2, "二": 2, "三": 3}
_ASKS_FOR_A_SET = re.compile(r"(?i)\b(?:roots?|solutions?|zeros|solve|all|possible|values of|which)\b|所有|解|哪")
_ASKS_FOR_AN_IDENTIFIER = re.compile(r"(?i)\b(?:version|serial|isbn|zip|postcode|barcode|(?:phone|id) number)\b")
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])|[。\n]")


@dataclass(frozen=True)
class Question:
    """Each fact is worked out on first use: a boxed answer needs almost none."""

    text: str

    @cached_property
    def stem(self) -> str:
        """The question proper, without its format hint or list of options."""
        text = _CHOICES_HEADING.split(_HINT.sub("", self.text))[0]
        labels = _option_labels(text)
        return text[: labels[0].start()] if labels else text

    @cached_property
    def words(self) -> tuple[str, ...]:
        return words(plain(self.stem))

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        return frozenset(self.words)

    @cached_property
    def asking(self) -> str:
        """The sentence that asks, as opposed to those that set the scene."""
        sentences = [sentence for sentence in _SENTENCE_BREAK.split(self.stem) if sentence.strip()] or [""]
        asking = [sentence for sentence in sentences if "?" in sentence]
        if not asking or re.search(r"(?i)true or false\?", asking[-1]):
            return plain(sentences[-1])
        return plain(asking[-1])

    @cached_property
    def topic(self) -> frozenset[str]:
        return frozenset(words(self.asking)) - FILLER

    @cached_property
    def places(self) -> int | None:
        """The number of decimal places asked for."""
        match = _PRECISION.search(with_digits(self.text).lower())
        if not match:
            return None
        if match["step"]:
            return len(match["step"])
        stated = match["count"] or match["name"] or match["chinese"]
        return int(stated) if stated.isdecimal() else _PLACES.get(stated, 0)

    @cached_property
    def options(self) -> tuple[str, ...]:
        """The options written into the question, in the order A, B, C."""
        labels = _option_labels(self.text)
        ends = [label.start() for label in labels[1:]] + [len(self.text)]
        return tuple(
            self.text[label.end() : end].strip(" \n.:").partition("\n")[0]
            for label, end in zip(labels, ends, strict=False)
        )

    @cached_property
    def asks_for_a_set(self) -> bool:
        return _ASKS_FOR_A_SET.search(self.asking) is not None

    @cached_property
    def asks_for_an_identifier(self) -> bool:
        return _ASKS_FOR_AN_IDENTIFIER.search(self.text) is not None

    def coverage(self, text: str) -> float:
        """The share of the question's topic that a text repeats."""
        return len(self.topic.intersection(words(text))) / len(self.topic) if self.topic else 0.0


@lru_cache(maxsize=1024)
def read_question(text: str) -> Question:
    if len(text) > _MAX_LENGTH:
        text = f"{text[: _MAX_LENGTH // 4]}\n{text[-_MAX_LENGTH:]}"
    return Question(tidy(text))


def _option_labels(text: str) -> list[re.Match[str]]:
    """The last longest run of labels A, B, C... in one style; none if there are fewer than two."""
    best: list[re.Match[str]] = []
    for style in _OPTION_STYLES:
        run: list[re.Match[str]] = []
        for label in style.finditer(text):
            if label[1] in "Aa":
                run = [label]
            elif run and ascii_uppercase.index(label[1].upper()) == len(run):
                run = [*run, label]
            if len(run) > max(len(best), 1) or (best and len(run) == len(best) and run[0].re is best[0].re):
                best = run
    return best
