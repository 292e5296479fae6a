"""What a question asks for, as far as its English wording shows. Where that is in doubt, nothing is claimed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import prod

from ...core.records import IMAGE_MARKER
from ...grading.sentences import split_sentences
from ...grading.words import FILLER, words

# Words that make an answer depend on every value of a series.
_OVER_ALL = re.compile(
    r"""(?ix)\b(?: mean|average|median|mode|range|fraction|probability|rank\w*|second|third|all\ the|top
      | (?:at\ )?(?:most|least)|max\w*|min(?:imum|imal)?|peak|best|worst|main|leading
      | (?:more|less|fewer|greater)\ than\ \W?\d[\d,.]*
      | (?:high|low|larg|small|bigg|great|few|long|short|tall|clos|near|earli|lat|old|young|fast|slow|cheap)est
    )\b"""
)
# Words and signs of any other step between looking and answering.
_A_STEP = re.compile(
    r"""(?ix) [=+*^√∠△°<>≤≥\\(] | \b(?:
        sum|add\w*|plus|minus|subtract\w*|times|twice|half|double\w*|product|multipl\w+|divi\w+|ratio|differ\w*|gap
      | together|altogether|combined|in\ (?:all|total)|and|or|than|between|more|less|fewer|above|below|over|under
      | chang\w+|increas\w+|decreas\w+|gr[eo]w\w*|rise|rose|f[ae]ll|drop\w*|left|remain\w*|exactly|same|equal\w*
      | if|not|must|would|could|should|can|(?-i:will|may)|need\w*|buy\w*|next|missing|possible|why|each|every|per
      | angles?|area|perimeter|volume|length|radius|diameter|slope|function|equation|solve|calculate|compute
    )\b"""
)
_IN_THE_IMAGE = r"(?:in|on) (?:the|this) (?:\w+ )?(?:image|picture|photo\w*|figure|chart|graph|plot|diagram|scene)"
_ONLY_LOOKS = re.compile(
    rf"""(?x) (?i:how\ many|what\ is\ the\ number\ of)\ (?:[a-z-]+\ ){{1,4}}
            (?:(?:are|do\ you\ see)\ )?(?:(?:there|shown|visible|pictured)\b\ ?(?:{_IN_THE_IMAGE.replace(" ", "[ ]")})?
            | {_IN_THE_IMAGE.replace(" ", "[ ]")}) \W*$
      | (?i:what(?:\ is|'s)\ the\ (?:value|number|percentage|share))\ (?:of|for|in)\ (?:["']|[A-Z][a-z]{{2}}|\d{{4}}\b)
      | (?i:what(?:\ is|'s)\ the\ (?:colou?r|title|label)|(?:what|which)\ colou?r)\b
      | (?i:what\ (?:was|were|percent\w*)|how\ (?:many|much)\b.*\b(?:was|were|did))\b
            .*\b(?:in|of)\ (?:[A-Z]\w+\ )?(?:19|20)\d\d\b"""
)

_NAME = r"""(?:"[^"]+"|(?:19|20)\d\d(?:/\d\d)?\b|[A-Z](?:[a-z][\w'-]*|\.[A-Z.]+|[A-Z]+\b)(?:(?: of)? [A-Z][\w'-]+)*)"""
_JOINT = r"(?:,? (?:and|or|than|to|minus|plus|versus|vs\.?)|,)(?: (?:in|on|at|for|of|by))?(?: the)? "
_NAMES = re.compile(rf"(?<= ){_NAME}(?:{_JOINT}{_NAME})+")
_MOST_NAMES = 5


@dataclass(frozen=True)
class Operation:
    """`results` are the answers that some readings allow, as the order of the names is not to be trusted."""

    name: str
    cue: str
    results: Callable[[Sequence[Fraction]], list[Fraction]]
    takes_two: bool = False


_MORE = "more|larger|greater|higher|bigger|longer|taller"
_LESS = "less|fewer|smaller|lower|shorter"
_OPERATIONS = (
    Operation("mean", "average|mean", lambda values: [sum(values, Fraction()) / len(values)]),
    Operation("product", "product of", lambda values: [prod(values, start=Fraction(1))]),
    Operation("ratio", "ratio", lambda v: [v[0] / v[1], v[1] / v[0]] if all(v) else [], takes_two=True),
    Operation(
        "difference",
        rf"difference|gap|how (?:many|much) (?:{_MORE}|{_LESS})",
        lambda values: [values[0] - values[1], values[1] - values[0]],
        takes_two=True,
    ),
    Operation("sum", "sum|total|add|together|altogether|combined|in all", lambda values: [sum(values, Fraction())]),
)
_CHOOSES = re.compile(rf"(?i)^(?:which|who)\b.*\b(?:(?P<most>{_MORE})|{_LESS})\b")
_CUES = re.compile("|".join(rf"\b(?:{cue})\b" for cue in (*(each.cue for each in _OPERATIONS), _MORE, _LESS)), re.I)


@dataclass(frozen=True)
class OneStep:
    """A question that takes one value for each of its `names`, and then calculates or picks a name.

    `subject` is its other words, which may say which of several series is meant.
    """

    names: tuple[str, ...]
    subject: str
    operation: Operation | None = None
    picks_largest: bool = False


def _asking(question: str) -> str:
    """The sentence that asks. Empty if there are several, or the others bring numbers of their own."""
    sentences = split_sentences(question.replace(IMAGE_MARKER, " ").strip())
    asking = [sentence for sentence in sentences if sentence.endswith("?")] or sentences
    others = " ".join(sentence for sentence in sentences if sentence not in asking)
    return asking[0] if len(asking) == 1 and not re.search(r"\d", others) else ""


def needs_every_value(question: str) -> bool:
    return bool(_OVER_ALL.search(question.rpartition(". ")[2]))


def takes_no_step(question: str) -> bool:
    """No word of it asks for more than looking. That is not enough by itself: "What is x?" has none either."""
    asking = _asking(question)
    is_english = not FILLER.isdisjoint(words(asking)) and asking.isascii()
    return is_english and not _OVER_ALL.search(asking) and not _A_STEP.search(asking)


def only_looks(question: str) -> bool:
    """It asks to read one value, name a colour, or count all things of a kind."""
    return takes_no_step(question) and bool(_ONLY_LOOKS.match(_asking(question)))


def one_step(question: str) -> OneStep | None:
    asking = _asking(question)
    if len(lists := _NAMES.findall(asking)) != 1:
        return None
    if not re.search(r" (?!of\b)[a-z]", lists[0]):  # Only commas, so these may be two clauses.
        return None
    names = tuple(name.strip('"') for name in re.findall(_NAME, lists[0]))
    if all(name.isupper() and name.isalpha() for name in names):  # Such as AB and CD, which must be worked out.
        return None
    rest = asking.replace(lists[0], " ")
    operations = [each for each in _OPERATIONS if re.search(rf"(?i)\b(?:{each.cue})\b", rest)]
    others = _CUES.sub(" ", rest)
    subject = " ".join(word for word in re.findall(r"[\w'/%-]+", others) if not FILLER.issuperset(words(word)))
    # Any further step or number would make right readings miss the gold.
    if len(names) > _MOST_NAMES or _OVER_ALL.search(others) or _A_STEP.search(subject) or _has_number(subject):
        return None
    if chooses := _CHOOSES.match(rest):
        return None if operations else OneStep(names, subject, picks_largest=bool(chooses["most"]))
    if len(operations) != 1:
        return None
    is_a_span = " to " in lists[0] or re.search(r"\bbetween\b", rest)  # "The total between 2015 and 2017"
    fits = len(names) == 2 if operations[0].takes_two else not is_a_span
    return OneStep(names, subject, operations[0]) if fits else None


def _has_number(text: str) -> bool:
    """Other than a year."""
    return bool(re.search(r"\b(?!(?:19|20)\d\d\b)\d|%|percent", text))
