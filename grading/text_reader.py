"""Decide whether a passage puts forward a name or phrase, and nothing else beside it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from .dates import with_standard_dates
from .markup import plain
from .questions import Question
from .result import Reading
from .sentences import HEDGE, HEDGES, clauses
from .words import ARTICLES, FILLER, NEGATIONS, Word, find_words, spelled_alike, words

# "It would decrease" says no more than "decrease".
_SKIPPED = ARTICLES | frozenset(words("it will would also probably"))
_PADDING = frozenset(words("is are be of most likely then population number amount"))
_COLOURS = frozenset(words("red orange yellow green blue purple pink brown black white gray cyan violet"))
_QUALIFIERS = _COLOURS | frozenset(words("light dark navy north south east west non counter anti semi"))
# Words that describe an answer without being a second one.
_DESCRIBING = FILLER | frozenset(
    words(
        "highest lowest largest smallest greatest biggest tallest shortest longest most least fewest best "
        "higher lower larger smaller greater bigger taller shorter longer more less fewer maximum minimum "
        "top value number amount share rate count total score bar line slice segment category column row "
        "label color shape size name type kind item object one option country year day month group "
        "part missing win won lead led come came rank get got take took make made use sell sold call "
        "hold wear contain think believe say find found know stand play eat go goes now overall "
        "definitely actually mostly"
    )
)
_JOINS = re.compile(r"(?i)[ \"']*(?:,? ?(?:and|as well as|和)|[,;/&|])[ \"']*(?:(?:the|an?) )?")
_OPENING = re.compile(r"(?i)(?:in|on|at|of|for|from|\w+ly)\b[^,]*(?=,)")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|never|neither|nor|except|unlike|no)|\bthan(?: \w+,)*(?:(?: \w+)? and)?"
    r"|n't|\bnon|不是?)"
    r"(?:[ -](?:the|an?|be|in|on|at|of|that|option))*[ \"'-]*$"
)
_DENIED_AFTER = re.compile(r"(?i)[\"']? ?(?:(?:is|are|was|were|does|do|has|would|can) ?)?(?:not\b|n't|incorrect|wrong)")
_PHRASE_BREAK = re.compile(r"(?i)[,;] |\b(?:and|but)\b")
_HEDGE_BEFORE = re.compile(rf"(?i)\b(?:or|either)\b|或|还是|[,;].*(?:{HEDGE})")


@lru_cache(maxsize=1024)
def prepared(text: str) -> str:
    return with_standard_dates(spelled_alike(text))


@lru_cache(maxsize=1024)
def phrase_key(text: str) -> tuple[str, ...]:
    """What two plain phrases share if they are the same answer."""
    keys = tuple(word.key for word in find_words(prepared(text)))
    return tuple(key for key in keys if key not in _SKIPPED) or keys


@dataclass(frozen=True, slots=True)
class TextReader:
    """`among_options`: the rival answers are known, and the caller looks for them."""

    gold: str
    question: Question
    among_options: bool = False

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        text = plain(passage)
        key = phrase_key(self.gold)
        if not key or phrase_key(text) == key:
            return Reading(text, bool(key) or text == self.gold) if text else None
        text = prepared(text)
        # A gold such as "Important, but lower priority" must not be cut at its own conjunction.
        whole = clauses(self.gold, stated=stated) != [self.gold]
        for clause in [text] if whole else clauses(text, stated=stated):
            found = find_words(clause)
            spans = _occurrences(found, key)
            if not spans and self.among_options:  # "hawks will decline" as "the hawk population will decline"
                spans = _occurrences([word for word in found if word.key in key or word.key not in _PADDING], key)
            spans = [span for span in spans if self._is_asserted(clause, *span)]
            if spans:
                start, end = spans[-1]
                if self._is_hedged(text, clause, start, end) or (
                    not self.among_options and self._has_rival(clause, found, start, end)
                ):
                    return Reading(clause, False)
                return Reading(clause[start:end], True)
            novel = [word for word in found if self._is_novel(word) or word.key in self._offered()]
            if not novel and len(rest := [word for word in found if word.key not in _DESCRIBING]) == 1:
                novel = rest  # a name taken from the question
            named = [word for word in novel if not word.key[0].isdigit() or key[0][0].isdigit()]
            if named and not self.among_options:
                return Reading(clause[named[0].start : named[-1].end], False)
        return None

    def _is_asserted(self, clause: str, start: int, end: int) -> bool:
        if _DENIED_BEFORE.search(clause[:start][-40:]) or _DENIED_AFTER.match(clause, end):
            return False
        # A response that only reads the question back has chosen nothing.
        said, asked = " ".join(words(clause)), " ".join(self.question.words)
        return not (said in asked and len(words(clause)) > len(words(self.gold)) + 2)

    def _is_hedged(self, text: str, clause: str, start: int, end: int) -> bool:
        after = clause[end:] + text.partition(clause)[2]
        return bool(_HEDGE_BEFORE.search(clause[:start]) or HEDGES.search(after))

    def _is_novel(self, word: Word) -> bool:
        return not (word.key in _DESCRIBING or word.key in NEGATIONS or word.key in self.question.vocabulary)

    def _offered(self) -> frozenset[str]:
        """The words on either side of the question's "or"."""
        asked = [key for key in self.question.words if key not in ARTICLES]
        return frozenset(key for pair in pairwise(asked) if "or" in pair for key in pair) - {"or"}

    def _has_rival(self, clause: str, found: list[Word], start: int, end: int) -> bool:
        gold = set(words(self.gold))
        offered = self._offered()
        opening = _OPENING.match(clause)  # the comma of "In 2019, Oak led" makes no list
        for word in found:
            if start <= word.start < end or word.key in gold or _DENIED_BEFORE.search(clause[: word.start][-40:]):
                continue
            gap = clause[word.end : start] if word.start < start else clause[end : word.start]
            touches = not gap.strip(" -\"'")
            listed = _JOINS.fullmatch(gap)
            if word.key in offered and not gold.isdisjoint(offered):
                return True
            if listed and word.key not in _DESCRIBING and not (opening and word.end == opening.end() < start):
                return True
            if touches and len(found) == len(gold) + 1 and self._is_another_name(clause, word):
                return True
            if self._is_novel(word) and self._competes(clause, word, touches, word.start > start):
                return True
        return self._repeats_its_frame(clause, start, end)

    def _is_another_name(self, clause: str, word: Word) -> bool:
        """True for "Oak Elm" where the question has both names; "red car" for a car's colour is fine."""
        return clause[word.start].isupper() and word.key not in _DESCRIBING and self.gold in self.question.text

    def _competes(self, clause: str, word: Word, touches: bool, follows: bool) -> bool:
        """Whether a word that the question does not explain is a second answer, or changes this one."""
        spelling = clause[word.start : word.end]
        if not spelling.isascii():
            return False
        if spelling[0].isdigit():
            return _shape(spelling) in map(_shape, self.gold.split()) or (touches and not follows)
        if not _COLOURS.isdisjoint(words(self.gold)) and (word.key in _COLOURS or (follows and touches)):
            return word.key in _COLOURS or spelling[0].isupper()  # "a red car" is still red
        inflected = spelling.endswith(("ed", "ing", "ly"))
        if spelling[0].isupper():
            is_a_setting = clause[: word.start].lower().endswith((" in ", " of ", " for "))
            return touches or not (is_a_setting or (inflected and word.start == 0))
        if not touches:
            return False
        is_verb = inflected or (spelling.endswith("s") and not self.gold.endswith("s"))
        return word.key in _QUALIFIERS or not is_verb or len(words(clause)) <= len(words(self.gold)) + 1

    def _repeats_its_frame(self, clause: str, start: int, end: int) -> bool:
        """True for "it is oak, it is elm" and "oak is highest and elm is highest"."""
        *earlier, opening = _PHRASE_BREAK.split(clause[:start])
        closing, *later = _PHRASE_BREAK.split(clause[end:])
        head, tail = words(opening), words(closing)
        return bool(head or tail) and any(
            len(other) > len(head) + len(tail)
            and other[: len(head)] == head
            and other[len(other) - len(tail) :] == tail
            and not set(other).issuperset(words(self.gold))
            for other in map(words, earlier + later)
        )


def _shape(spelling: str) -> str:
    return re.sub("[0-9]+", "0", spelling)


def _occurrences(found: list[Word], key: tuple[str, ...]) -> list[tuple[int, int]]:
    kept = found if _SKIPPED.issuperset(key) else [word for word in found if word.key not in _SKIPPED]
    keys = tuple(word.key for word in kept)
    return [
        (kept[index].start, kept[index + len(key) - 1].end)
        for index in range(len(keys))
        if keys[index : index + len(key)] == key
    ]
