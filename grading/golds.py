"""Work out what a gold answer means, and so which reader grades responses against it."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from .free_form import free_form_reader
from .markup import plain, tidy
from .option_reader import OptionReader, option_text
from .questions import Question
from .result import Reader
from .sentences import MAX_PASSAGE
from .structure_reader import StructureReader
from .structures import Group, parse_structure

_LETTERS = re.compile(r"\(?[A-Z]\)?(?:(?:,? and |[,;] ?| )\(?[A-Z]\)?)*")
_LETTER_WITH_TEXT = re.compile(r"(?:\(([A-H])\)|([A-H])[.:)]) (.+)")
_OWN_LABEL = re.compile(r"\(?([A-Z])[.:)] ?(?=.)")
_PICTURED_OPTIONS = 10


def readers_for(answer: str, choices: Sequence[str], question: Question) -> list[Reader]:
    """One reader for each accepted form of the gold. MM-Vet joins forms with <OR>, and parts with <AND>."""
    readers: list[Reader] = []
    for form in answer[:MAX_PASSAGE].split("<OR>"):
        parts = [plain(tidy(part)) for part in form.split("<AND>")]
        if len(parts) > 1:
            readers.append(StructureReader(Group("{}", tuple(map(parse_structure, parts))), question))
        elif gold := parts[0]:
            readers.append(_option_reader(gold, choices, question) or free_form_reader(gold, question))
    return readers


def _option_reader(gold: str, choices: Sequence[str], question: Question) -> OptionReader | None:
    options = _labelled(choices or question.options)
    letters = _gold_letters(gold, options, question) if options else frozenset()
    if letters:
        return OptionReader(options, letters, question)
    # The options are only in the picture, or the list in the question is not the options.
    pictured = dict.fromkeys(ascii_uppercase[:_PICTURED_OPTIONS], "")
    if _LETTERS.fullmatch(gold):
        letters = frozenset(re.findall("[A-Z]", gold))
        if len(letters) == 1 and letters.isdisjoint(pictured):
            return OptionReader(dict.fromkeys(ascii_uppercase, ""), letters, question)
        # Letters out of order, as in "C, A, B", are a ranking and not a selection.
        if letters <= set(pictured) and sorted(letters) == re.findall("[A-Z]", gold):
            return OptionReader(pictured, letters, question)
    elif match := _LETTER_WITH_TEXT.fullmatch(gold):
        letter = match[1] or match[2]
        return OptionReader(pictured | {letter: match[3]}, frozenset(letter), question)
    return None


def _labelled(choices: Sequence[str]) -> dict[str, str]:
    options = {letter: option_text(tidy(str(choice))) for letter, choice in zip(ascii_uppercase, choices, strict=False)}
    labels = {letter: _OWN_LABEL.match(option) for letter, option in options.items()}
    if all(label and label[1] == letter for letter, label in labels.items()):
        return {letter: _OWN_LABEL.sub("", option, count=1) for letter, option in options.items()}
    return options


def _gold_letters(gold: str, options: dict[str, str], question: Question) -> frozenset[str]:
    several = gold.isupper() and list(gold) == sorted(set(gold)) and set(gold) <= set(options)
    if several and (len(gold) == 1 or gold not in options.values()):
        return frozenset(gold)
    picked = OptionReader(options, frozenset(), question).pick(gold, stated=True)
    if picked and (len(picked[1]) == 1 or _LETTERS.fullmatch(gold)):
        return picked[1]
    return frozenset()
