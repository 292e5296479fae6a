"""Choose the sentence that concludes a response in which no answer is marked."""

import re
from collections.abc import Callable
from functools import cache

from .markup import plain
from .questions import Question
from .result import Reader, Reading
from .sentences import MAX_PASSAGE, REFUSAL, asserts, is_bare, split_sentences
from .words import words

_CONCLUDES = re.compile(
    r"(?i)^\W*(?:so|therefore|thus|hence|finally|in (?:conclusion|total|summary)|overall|this means)\b"
    r"|所以|因此|故|\bis (?:the )?(?:correct|right|answer)\b|\bwe (?:get|find|obtain)\b"
)
_CORRECTS_ITSELF = re.compile(r"(?i)^\W*(?:actually|wait|correction|no, wait|on second thought)\b")
_CALCULATION = re.compile(r"[^=]*=[^=]*\d\)?(?: ?[*+] ?| [-/] )\(?\d[^=]*")

# A sentence's claim to be the conclusion. None of it depends on whether the sentence is right.
_REPEATS_THE_QUESTION = 2.0
_IS_LAST = 1.0
_IS_FIRST = 0.6
_IS_MARKED = 1.0
_IS_BOLD = 0.5
_IS_BARE = 3.0
_PER_POSITION = 0.3
_CLOSING_SENTENCES = 2  # an earlier "so" concludes only a step


def read_prose(text: str, reader: Reader, question: Question) -> Reading | None:
    sentences = split_sentences(text)
    if len(sentences) > 1 and all(is_bare(sentence) and sentence[-1] not in ".?!:" for sentence in sentences):
        column = reader.read(", ".join(sentences)[:MAX_PASSAGE], stated=False)
        if column and column.correct:  # the parts of a list, one to a line
            return column

    @cache
    def reading_of(index: int) -> Reading | None:
        in_range = 0 <= index < len(sentences)
        return reader.read(sentences[index], stated=False) if in_range and asserts(sentences[index]) else None

    standing = _still_standing(sentences, reading_of)
    last = next((index for index in reversed(standing) if reading_of(index)), None)
    if last is None:
        return None
    by_claim = sorted(range(standing.start, last + 1), key=lambda index: -_claim(sentences, index, last, question))
    chosen, reading = next((index, reading) for index in by_claim if (reading := reading_of(index)))
    if reading.correct:
        # "It is 3. It is 4." and a column of options are lists, whichever entry is right.
        for index in (chosen - 1, chosen + 1):
            other = reading_of(index)
            if other and index < chosen and _CALCULATION.fullmatch(plain(sentences[index])):
                continue  # "x = 3 * 4" is the step before "x = 12"
            if other and not other.correct and _are_alike(sentences[chosen], reading, sentences[index], other):
                return Reading(f"{reading.text}, {other.text}", False)
    return reading


def _still_standing(sentences: list[str], reading_of: Callable[[int], Reading | None]) -> range:
    """The sentences that no later refusal or correction takes back."""
    for index in reversed(range(len(sentences))):
        if REFUSAL.search(sentences[index]):
            reading = reading_of(index)
            is_the_answer = reading and reading.correct and REFUSAL.search(reading.text)  # "Cannot tell"
            return range(index if is_the_answer else index + 1, len(sentences))
        if _CORRECTS_ITSELF.match(sentences[index]) and reading_of(index):
            return range(index, len(sentences))
    return range(len(sentences))


def _claim(sentences: list[str], index: int, last: int, question: Question) -> float:
    sentence = sentences[index]
    return (
        _REPEATS_THE_QUESTION * question.coverage(sentence)
        + _IS_LAST * (index == last)
        + _IS_FIRST * (index == 0)
        + _IS_MARKED * (index >= last - _CLOSING_SENTENCES and bool(_CONCLUDES.search(sentence)))
        + _IS_BOLD * ("**" in sentence)
        + _IS_BARE * (index in (0, len(sentences) - 1) and is_bare(sentence))
        + _PER_POSITION * index / len(sentences)
    )


def _are_alike(sentence: str, reading: Reading, other_sentence: str, other: Reading) -> bool:
    frame = _frame(sentence, reading)
    return frame == _frame(other_sentence, other) and (bool(frame) or is_bare(other_sentence))


def _frame(sentence: str, reading: Reading) -> str:
    """What is left of a sentence without its answer."""
    return " ".join(words(plain(sentence))).replace(" ".join(words(reading.text)), "", 1).strip()
