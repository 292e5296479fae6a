"""Separating a multiple-choice question's options from its text."""

import re
from string import ascii_uppercase

from ..core.errors import RowError

_HEADING = r"(?:Choices|Options|选项)\s*[:：]"
_LABELS = (r"[(（]([A-Z])[)）][.:]?", r"([A-Z])[.．、]", r"([A-Z])[)）]", r"([A-Z])[:：]")
# One option per line is the surest sign. Failing that, options may run on after spaces or a bracket.
_STYLES = [
    re.compile(before + label, re.MULTILINE)
    for before in (r"^[ \t]*", r"(?:^|(?<=[\s;；:：?？)）]))")
    for label in _LABELS
]
# A colon needs a space after it, or the ratios A:B and B:C would lose their first halves.
_OWN_LABEL = re.compile(r"[(（]?([A-Za-z])(?:[)）][.:]?|[.．、：]|: )\s*+(?=.)")
_ENDS_IN_HEADING = re.compile(rf"(?:^|(?<=[\s?？.。)）])){_HEADING}\s*\Z")


def split_options(text: str, gold: str) -> tuple[str, tuple[str, ...]]:
    """The question and its options. Lettered parts are options only if a heading says so or the gold picks one."""
    runs = [_last_run(style, text) for style in _STYLES]
    # The longest run; but a run at line starts wins over one that only adds a letter from its last option.
    labels = max(runs, key=lambda run: len(run) - 1.5 * _extends_a_list_of_lines(run, runs[: len(_LABELS)]))
    if len(labels) < 2:
        return text, ()
    ends = [label.start() for label in labels[1:]] + [len(text)]
    options = tuple(text[label.end() : end].strip() for label, end in zip(labels, ends, strict=True))
    before = text[: labels[0].start()]
    question, announced = _ENDS_IN_HEADING.subn("", before)
    letters = re.sub(r"[\s,，、()]", "", gold)
    picks_by_letter = bool(letters) and set(letters) <= set(ascii_uppercase[: len(options)])
    picks_by_text = gold in options or re.match(r"\(?[A-Z][.:)]", gold)
    # "Start at A. Walk to B. Which is nearer?" names points.
    is_prose = re.search(r"\w \Z", before) and (len(options) < 3 or options[-1].endswith("?"))
    if all(options) and (announced or ((picks_by_letter or picks_by_text) and not is_prose)):
        return question.strip(), options
    return text, ()


def _last_run(style: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The labels A, B, C... of the longest run in this style, from its last A."""
    best: list[re.Match[str]] = []
    runs: list[list[re.Match[str]]] = []
    for label in style.finditer(text):
        if label[1] == "A":
            runs = [*runs[-7:], []]
        for run in runs:
            if ascii_uppercase.index(label[1]) == len(run):
                run.append(label)
                best = run if len(run) >= len(best) else best
    return best


def _extends_a_list_of_lines(run: list[re.Match[str]], by_line: list[list[re.Match[str]]]) -> bool:
    ends = [label.end() for label in run]
    return any(len(lines) > 2 and ends[:-1] == [label.end() for label in lines] for lines in by_line)


def stem_of(text: str) -> str:
    """The question without any lettered options."""
    return split_options(text, "A")[0]


def without_labels(options: tuple[str, ...]) -> tuple[str, ...]:
    """The options without their own letters, if every one starts with its letter."""
    texts = []
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if not (label := _OWN_LABEL.match(option)) or label[1].upper() != letter:
            return options
        texts.append(option[label.end() :])
    return tuple(texts) if len(texts) == len(options) else options


def without_listed_options(question: str, options: tuple[str, ...]) -> str:
    """The question without its own lettered list of these same options."""
    if not options or _loosely(options[-1]) not in _loosely(question):
        return question
    stem, listed = split_options(question, "A")
    if not stem or len(listed) != len(options):
        return question
    last, _, after = (listed[-1], "", "") if "\n" in options[-1] else listed[-1].partition("\n")
    theirs, ours = list(map(_loosely, (*listed[:-1], last))), list(map(_loosely, options))
    if theirs != ours and sorted(theirs) == sorted(ours):
        raise RowError("unreadable choices", "the question lists the same options in another order")
    return f"{stem}\n{after.strip()}".strip() if theirs == ours else question


def _loosely(text: str) -> str:
    return " ".join(text.split()).rstrip(".,;，；。").casefold()
