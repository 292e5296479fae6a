"""Read yes or no (true or false) from a word, or from a sentence that restates the question."""

import re
from dataclasses import dataclass

from .markup import plain
from .questions import Question
from .result import Reading
from .sentences import HEDGES, REFUSAL, clauses
from .words import FILLER, NEGATIONS, words

_POLARITY = dict.fromkeys(["yes", "true", "是", "是的", "对", "对的", "正确"], True) | dict.fromkeys(
    ["no", "false", "否", "不是", "不", "不对", "错", "错误", "不正确"], False
)
_ALSO_IN_RESPONSES = {"yeah": True, "yep": True, "correct": True, "nope": False, "incorrect": False}
_VERDICT = re.compile(
    r"""(?ix) (?P<negated>\bnot\ |n't\ )?
        (?P<word> \b(?:yes|true|false|yeah|yep|nope)\b
                | \bno\b(?=$|\ ?[^\w\s]|\ (?:or|and|yes|no|it|he|she|they|there|the|because|since)\b)
                | (?:^|(?<=statement\ is\ ))(?:in)?correct\b(?!\ \w)
                | (?:^|(?<=[ ,或]))(?:是的?|不是|不?对|否|错误?|不?正确)(?=$|[ ,或]) )"""
)
# A verdict's word that is part of something else.
_NO_VERDICT = re.compile(
    r"""(?ix) \b(?:no|yes|true|false)-(?=[a-z])(?!(?:no|yes|or|one|it|there|the)\b)        # no-parking
      | (?<=[ (])no\.(?=\ ?[0-9]|\ of\b) | \bno\ doubt\b                                  # No. 14
      | (?:(?<=\ba\ )|(?<=["']))(?:no|true|false)\ (?!statement|claim|\w+\ (?:is|are)\b)(?=\w)  # a No Entry sign
      | \b(?:says|saying|reads|reading|marked|labell?ed|word)\ ["'](?:no|yes)\b"""
)
_ADDED_DENIAL = re.compile(r"(?i),? (?:with|and|but) (?:has |there (?:is|are) )?no [^,;]+")
_UNDECIDED = re.compile(r"(?i)\b(?:whether|if|unclear)\b")
_EMPHATIC = re.compile(r"(?i)\b(?:does|do|did)(?: not|n't)? (\w+ \w+)")
_SHORT_ANSWER = re.compile(r"(?i)(?:it|he|she|they|there) (?:is|are|was|were|does|do|did|has|can)(?: not|n't)?")
_MORE = frozenset(words("greater larger bigger higher more taller longer heavier"))
_LESS = frozenset(words("less smaller lower fewer shorter lighter"))
_MOST = frozenset(words("greatest largest biggest highest most tallest longest maximum"))
_LEAST = frozenset(words("least smallest lowest fewest shortest minimum"))
_DENIALS = NEGATIONS | {"no"}
_COMPARING = _MORE | _LESS | _MOST | _LEAST
_IS_SYMBOL = re.compile(r"[a-z]|\W")
# The share of the question that a sentence must repeat. A comparison may shorten both its sides.
_COVERAGE = 0.8
_COVERAGE_OF_A_COMPARISON = 0.6


def polarity(text: str) -> bool | None:
    """What a plain gold or option means, if it is just a yes or a no."""
    return _POLARITY.get(text.lower())


@dataclass(frozen=True, slots=True)
class YesNoReader:
    gold: bool
    question: Question

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        text = _NO_VERDICT.sub("", plain(passage))
        verdicts = list(_VERDICT.finditer(text))
        if verdicts and not _UNDECIDED.search(text[: verdicts[0].start()]):
            meanings = {
                (_POLARITY | _ALSO_IN_RESPONSES).get(verdict["word"].lower()) != bool(verdict["negated"])
                for verdict in verdicts
            }
            if len(meanings) > 1 or re.search(r"(?i)\bor not\b", text):
                return Reading(text, False)
            # With its whole sentence, so that a leading "Yes," weighs as much as a bare "Yes".
            return Reading(text if verdicts[0].start() == 0 else verdicts[0][0], meanings == {self.gold})
        for clause in clauses(text, stated=stated)[:1]:
            meaning = self._implied_by(clause)
            if meaning is not None:
                return Reading("yes" if meaning else "no", meaning == self.gold)
        return None

    def _implied_by(self, clause: str) -> bool | None:
        if _UNDECIDED.search(clause) or REFUSAL.search(clause) or HEDGES.search(clause):
            return None
        # "There is a bus with no passengers" denies nothing that was asked.
        clause = _ADDED_DENIAL.sub(lambda added: added[0] if self.question.coverage(added[0]) else "", clause)
        said, asked = words(clause), words(_NO_VERDICT.sub("", self.question.asking))
        if said == asked and self.question.asking.endswith("?"):
            return None
        affirms = _DENIALS.isdisjoint(said) == _DENIALS.isdisjoint(asked)
        emphatic = _EMPHATIC.search(clause)
        if _SHORT_ANSWER.fullmatch(clause) or (emphatic and emphatic[1].lower() in self.question.asking.lower()):
            return affirms
        topic = {word for word in self.question.topic - _COMPARING - _DENIALS if not _IS_SYMBOL.fullmatch(word)}
        needed = _COVERAGE_OF_A_COMPARISON if "than" in said and "than" in asked else _COVERAGE
        if not topic or len(topic.intersection(said)) < needed * len(topic):
            return None
        direction, asked_direction = _direction(said), _direction(asked)
        if not asked_direction:
            return affirms if topic.issubset(said) else None
        if not direction:
            return None
        agrees = (direction == asked_direction) != _sides_swapped(said, asked)
        if agrees:
            return affirms
        return False if affirms else None


def _direction(said: tuple[str, ...]) -> int:
    for word in said:
        if word in _MORE or word in _MOST:
            return 1
        if word in _LESS or word in _LEAST:
            return -1
    return 0


def _sides_swapped(said: tuple[str, ...], asked: tuple[str, ...]) -> bool:
    """Whether "B ... than A" replies to "A ... than B"."""
    if "than" not in said or "than" not in asked:
        return False
    other = set(said[said.index("than") :]) - FILLER
    split = asked.index("than")
    return len(other.intersection(asked[:split])) > len(other.intersection(asked[split:]))
