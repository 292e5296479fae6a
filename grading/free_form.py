"""Choose the reader for a gold answer that is not one of a set of options."""

import re
from dataclasses import dataclass

from .markup import plain
from .number_reader import NumberReader
from .quantities import as_quantity
from .questions import Question
from .result import Reader, Reading
from .structure_reader import StructureReader
from .structures import Group, Named, is_formula, is_word_list, parse_structure
from .text_reader import TextReader
from .yes_no_reader import YesNoReader, polarity

# Digits that name something: 007, the season 2010/11, 3.10.2, dates, ranges and telephone numbers.
_IDENTIFIER = re.compile(
    r"0[0-9]+|(?:19|20)[0-9]{2}/(?:19|20)?[0-9]{2}|[0-9]+(?:[./][0-9]+){2,}|[0-9]+(?:-[0-9]+)+"
    r"|(?i:[a-z]+\.? [0-9]{1,2}(?:st|nd|rd|th)?, [0-9]{4})"
)


def free_form_reader(gold: str, question: Question, *, among_options: bool = False) -> Reader:
    """`gold` is plain text."""
    if (meaning := polarity(gold)) is not None:
        return YesNoReader(meaning, question)
    if _IDENTIFIER.fullmatch(gold) or (re.fullmatch(r"[0-9]+\.[0-9]+", gold) and question.asks_for_an_identifier):
        return TextReader(gold, question, among_options)
    if quantity := as_quantity(gold):
        return NumberReader(quantity, question)
    structure = parse_structure(gold)
    if isinstance(structure, str):
        if structure != gold:
            return free_form_reader(structure, question, among_options=among_options)
        if not is_formula(gold):
            return TextReader(gold, question, among_options)
    elif isinstance(structure, Named) and isinstance(structure.value, str):
        if not among_options and (quantity := as_quantity(structure.value)):
            return _NamedNumberReader(NumberReader(quantity, question), StructureReader(structure, question))
    elif isinstance(structure, Group) and _is_a_phrase(structure, among_options):
        return TextReader(gold, question, among_options)
    return StructureReader(structure, question)


def _is_a_phrase(group: Group, among_options: bool) -> bool:
    """True for "Black or African American alone", which only looks like a list."""
    has_words = any(isinstance(item, str) and re.search("[a-z]{4}", item) for item in group.items)
    if group.brackets not in ("", "{}") or not (is_word_list(group) or (has_words and among_options)):
        return False
    return among_options or group.brackets == "{}" or any(len(str(item).split()) > 2 for item in group.items)


@dataclass(frozen=True, slots=True)
class _NamedNumberReader:
    """For a gold such as "x = 5", which "5" matches and "y = 5" does not."""

    number: NumberReader
    equation: StructureReader

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        is_equation = re.fullmatch(r"[a-z] ?=[^=]*", plain(passage))
        return (self.equation if is_equation else self.number).read(passage, stated=stated)
