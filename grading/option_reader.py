"""Read which option of a multiple-choice question a passage picks, by letter or by content."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from .free_form import free_form_reader
from .markup import plain
from .quantities import as_quantity
from .questions import Question
from .result import Reader, Reading
from .sentences import HEDGE, NO_OPTION, clauses

_ALONE = r"(?![A-Za-z0-9'_^])"
_NOUN = r"(?i:option|choice|answer|letter)s?:?[ ]|选项?[ ]?"
_LEADING = re.compile(
    rf"""(?:(?i:the\ )?(?:{_NOUN}))?
         (?: [(\[{{]\ ?([A-Za-z])\ ?[)\]}}]
           | ([A-Za-z])(?:$|[.):](?!\w\.))
           | ([A-Z])(?=\ -\ |\ \(|,\ [a-z]{{2}}) )""",
    re.VERBOSE,
)
_MARKED = re.compile(
    rf"(?<![A-Za-z0-9])\(([A-Z])\)|(?:{_NOUN})\(?([A-Z]){_ALONE}|(?<![A-Za-z])([A-Z])(?=选项|\) |\. \S)"
)
_PREDICATED = re.compile(
    r"(?:\b(?:is|be|are|choose|pick|select)|[:是为]) ?\"?([A-Z])(?=$|[\",)]| (?:or|and)\b)"
    r"|^([A-Z]) (?=is\b|or\b|或)"
)
_OPENS = re.compile(r"^([A-Z])(?= [0-9A-Z]|$)")
_ANY_CAPITAL = re.compile(
    rf"(?<![\w'∠△°-])(?!I (?!is\b|or\b|and\b)[a-z]|^A (?!is\b|or\b|and\b|has\b)[a-z])([A-Z]){_ALONE}"
)
_JOINER = rf"(?:[ ,;/&+()\[\]]|\band\b|和|{HEDGE}|{_NOUN})"
_ONLY_LETTERS = re.compile(rf"{_JOINER}*+(?:[A-Z]{_ALONE}\.?{_JOINER}*+)+")
_LISTED_NEXT = re.compile(rf"\)?{_JOINER}++([A-Z]){_ALONE}(?! (?!or\b|and\b|is\b|are\b)[a-z])")
_ALTERNATIVE = re.compile(rf"(?i)(?:{HEDGE})(?: (?:{HEDGE}))? ?")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|than|neither|nor|except|eliminate|rule out|unlike)|n't|不是|排除)(?: be)? ?$"
)
_DENIED_AFTER = re.compile(
    r"(?i)\)?:? ?(?:(?:is|are|does|do|can|would) ?(?:not|n't)\b"
    r"|(?:is|are) (?:incorrect|wrong)\b|选项?错误|不正确)"
)
_AFTER_LETTER = re.compile(r"^(?:[ :),]|[-.](?![0-9\\√π]))+")
_MAX_OPTION_LENGTH = 300


def option_text(option: str) -> str:
    return plain(option[:_MAX_OPTION_LENGTH])


def compact(text: str) -> str:
    return re.sub(r"[ {}]", "", text).casefold()


@dataclass(frozen=True, slots=True)
class OptionReader:
    """`options` maps each letter to its plain text, which is empty if only the picture shows it."""

    options: Mapping[str, str]
    gold: frozenset[str]
    question: Question

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        text = plain(passage)
        picked = self.pick(text, stated=stated)
        if picked is None:
            return None
        shown, letters = picked
        return Reading(shown, self._meanings(letters) == self._meanings(self.gold))

    def pick(self, text: str, *, stated: bool) -> tuple[str, frozenset[str]] | None:
        """The words that pick, and the letters picked: none for an answer that is not on offer."""
        if text in self.options:
            return text, frozenset(text)
        if quoted := self._quoted(text):
            return text, quoted
        if letters := self._only_letters(text):
            return text, frozenset() if _ALTERNATIVE.search(text) else letters
        leading = _LEADING.match(text)
        letter = (leading[1] or leading[2] or leading[3]).upper() if leading else ""
        if leading and letter in self.options and not _DENIED_AFTER.match(text, leading.end()):
            return text, frozenset(letter) | self._also_offered(letter, text[leading.end() :])
        for clause in clauses(text, stated=stated):
            if named := self._named(clause, stated):
                first = min(named, key=named.__getitem__)
                rest = clause[named[first] :] + text.partition(clause)[2]
                letters = frozenset(named) | self._also_offered(first, rest)
                return ", ".join(sorted(letters)), letters
        return self._by_content(text, stated)

    def _meanings(self, letters: frozenset[str]) -> set[str]:
        """An option that is listed twice is right under either letter."""
        return {self.options[letter] or letter for letter in letters}

    def _quoted(self, text: str) -> frozenset[str]:
        """The option whose text this is. Case decides between options such as Aa and AA."""
        for spelled in (str, compact):
            for letter, option in self.options.items():
                if option and spelled(option) == spelled(text):
                    return frozenset(letter)
        return frozenset()

    def _only_letters(self, text: str) -> frozenset[str]:
        if len(self.gold) > 1 and re.fullmatch("[A-Z]+", text):
            text = " ".join(text)
        if not _ONLY_LETTERS.fullmatch(text):
            return frozenset()
        letters = frozenset(re.findall(rf"(?<![A-Za-z])[A-Z]{_ALONE}", text))
        return letters if letters.issubset(self.options) else frozenset()

    def _named(self, clause: str, stated: bool) -> dict[str, int]:
        """The letters that a clause puts forward, each with where its mention ends."""
        patterns = [_MARKED, _PREDICATED]
        if all(option in ("", letter) for letter, option in self.options.items() if letter in "ABC"):
            patterns.append(_ANY_CAPITAL)  # the options are labels in the picture: "Figure B"
        elif stated:
            patterns.append(_OPENS)
        for pattern in patterns:
            named: dict[str, int] = {}
            for match in pattern.finditer(clause):
                letter = match[match.lastindex or 0]
                denied = _DENIED_BEFORE.search(clause[: match.start()][-20:]) or _DENIED_AFTER.match(
                    clause, match.end()
                )
                if letter in self.options and not denied:
                    named.setdefault(letter, match.end())
                    listed = _LISTED_NEXT.match(clause, match.end())
                    while listed and listed[1] in self.options and not self.options[letter].startswith(listed[1]):
                        named.setdefault(listed[1], listed.end())
                        listed = _LISTED_NEXT.match(clause, listed.end())
            if named:
                return named
        return {}

    def _also_offered(self, letter: str, rest: str) -> frozenset[str]:
        """The other options that the words after a letter put forward: "(A) 10 or 15", or A with B's text."""
        rest = _AFTER_LETTER.sub("", rest)
        own = self.options[letter]
        if own and compact(rest) == compact(own):
            return frozenset()
        if own and rest.casefold().startswith(own.casefold()) and not rest[len(own) :][:1].isalnum():
            quoted, rest = self._quoted(rest), rest[len(own) :]
        else:
            quoted = self._quoted(rest.strip("()")) or self._quoted(rest)
        others = set(quoted | self._only_letters(rest))
        if alternative := _ALTERNATIVE.search(rest):
            offered = rest[alternative.end() :]
            others |= self._quoted(offered) | self._only_letters(offered) | set(self._named(offered, True))
        for clause in clauses(f"_ {rest}", stated=True)[:1]:
            for match in _MARKED.finditer(clause):
                if not _DENIED_BEFORE.search(clause[: match.start()]) and not _DENIED_AFTER.match(clause, match.end()):
                    others.add(match[match.lastindex or 0])
        return frozenset(others.intersection(self.options))

    def _by_content(self, text: str, stated: bool) -> tuple[str, frozenset[str]] | None:
        readings = {
            letter: reading
            for letter, option in self.options.items()
            if option not in ("", letter) and (reading := self._reader(letter).read(text, stated=stated))
        }
        matched = {letter: reading.text for letter, reading in readings.items() if reading.correct}
        # "Light blue" picks that option, and not "blue" as well.
        letters = frozenset(
            letter
            for letter, shown in matched.items()
            if not any(shown != other and shown in other for other in matched.values())
        )
        if len(letters) > 1:
            letters = self._narrowed(letters, text, stated)
        if letters:
            return ", ".join(dict.fromkeys(matched[letter] for letter in sorted(letters))), letters
        return next(((reading.text, letters) for reading in readings.values()), None)

    def _narrowed(self, letters: frozenset[str], text: str, stated: bool) -> frozenset[str]:
        """Of several matching options, those matched without rounding, or in the concluding clause."""
        given = as_quantity(text)
        if given:
            values = {letter: as_quantity(self.options[letter]) for letter in letters}
            kept = [letter for letter, option in values.items() if option and option.value == given.value]
        else:
            kept = [
                letter
                for letter in letters
                for clause in clauses(text, stated=stated)[:1]
                if (reading := self._reader(letter).read(clause, stated=stated)) and reading.correct
            ]
        return frozenset(kept) or letters

    def _reader(self, letter: str) -> Reader:
        reader = free_form_reader(self.options[letter], self.question, among_options=True)
        if self.options[letter].lower() != "none":
            return reader
        is_a_count = any(map(as_quantity, self.options.values()))
        return _NoneReader(reader, free_form_reader("0", self.question) if is_a_count else None)


@dataclass(frozen=True, slots=True)
class _NoneReader:
    """For the option "None". Among numbers it is `zero`, and "none of the above" rejects it with the others."""

    word: Reader
    zero: Reader | None

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        if re.search(NO_OPTION, passage, re.IGNORECASE):
            return Reading(passage, False)
        return (self.zero and self.zero.read(passage, stated=stated)) or self.word.read(passage, stated=stated)
