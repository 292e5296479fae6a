"""Compare answers that have parts: equations, inequalities, points, intervals, sets, lists and matrices."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .expressions import MAX_LENGTH, Expression, constant_ratio, equal, parse_expression
from .quantities import as_quantity, same_quantity
from .text_reader import phrase_key

_MAX_DEPTH = 3
_SEPARATOR = re.compile(r",? (?:and|or) |[;∪和或]|(?<![0-9]),|,(?![0-9]{3}(?![0-9]))")
_COMMA = re.compile("[,;]")
_RELATION = re.compile("[=≈<>≤≥≠]")
_NAME = re.compile(r"(?:m?[∠△] ?\w{1,3}|[^\W\d][\w{}' ]{0,30}(?:\([a-z0-9]\))?|) ?(?=[=≈∈])")
_NAMED_POINT = re.compile(r"[A-Z]'?(?:_\w)? ?(?=\(.*,)")
_SET_BUILDER = re.compile(r"\\?\{ ?[a-z] ?[|:](.*?)\\?\}")
_MATRIX = re.compile(r"[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[clr]+\})?(.*)\\end\{\1\}[)\]]?")
_BRACKETED = re.compile(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})")
_TRAILING_UNIT = re.compile(r" (?:[cmk]?m|units?)(?: ?\^ ?\{?[23]\}?)?$")
_FLIPPED = {">": "<", "≥": "≤"}
_MATHEMATICAL = re.compile(r"[-+*/^√π\\|(!]|[0-9] ?[a-zα-ω]|^[a-zα-ω]$|\b(?:sin|cos|tan|ln|log) ")


@dataclass(frozen=True, slots=True)
class Group:
    """`brackets` is "()", "[)" and so on, "{}" for a set, and empty for a bare list."""

    brackets: str
    items: tuple["Structure", ...]


@dataclass(frozen=True, slots=True)
class Relation:
    """`difference` compared with zero."""

    sign: str
    difference: Expression


@dataclass(frozen=True, slots=True)
class Named:
    """`name = value`, where the name may be left out. `equation` is the same text as a relation."""

    name: str
    value: "Structure"
    equation: Relation | None


@dataclass(frozen=True, slots=True)
class Interval:
    """The solutions of an inequality in one variable; written with brackets it is a `Group`."""

    variable: str
    bounds: Group


Structure = Group | Relation | Named | Interval | str


@lru_cache(maxsize=4096)
def parse_structure(text: str, depth: int = 0) -> Structure:
    """Split a plain text as far as it goes; what has no parts stays a string."""
    text = text.strip(" '\"")
    if depth > _MAX_DEPTH or len(text) > MAX_LENGTH:
        return text
    if builder := _SET_BUILDER.fullmatch(text):
        return parse_structure(builder[1], depth + 1)
    if matrix := _MATRIX.fullmatch(text):
        rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
        return Group("[]", tuple(_group("[]", row, depth + 1) if len(row) > 1 else row[0].strip() for row in rows))
    if len(parts := _split(text, _SEPARATOR)) > 1:
        return _group("{}" if re.search(" or |[∪或]", text) else "", parts, depth)
    if text.count("±") == 1:
        return _group("{}", [text.replace("±", "+"), text.replace("±", "-")], depth)
    if point := _NAMED_POINT.match(text):
        return Named(point[0].strip(), parse_structure(text[point.end() :], depth + 1), None)
    if name := _NAME.match(text):
        value = _split(text[name.end() + 1 :], re.compile("[=≈]"))[-1]
        equation = _relation(text)
        return Named(
            name[0].replace(" ", ""),
            parse_structure(value, depth + 1),
            equation if isinstance(equation, Relation) else None,
        )
    if (bracketed := _BRACKETED.fullmatch(text)) and _is_balanced(bracketed[2]):
        parts = _split(bracketed[2], _SEPARATOR if ", " in text else _COMMA)
        if len(parts) > 1:
            return _group(bracketed[1][-1] + bracketed[3][-1], parts, depth)
        if bracketed[1] != "(":
            return parse_structure(bracketed[2], depth + 1)
    return _interval(text) or _relation(text) or text


def is_formula(text: str) -> bool:
    """Whether a plain text is algebra, and not a word or code whose letters would commute."""
    if re.fullmatch(r"[0-9 ./:-]+|[A-Za-z]{2,}[-/]\w+|\w+[-/][A-Za-z]{3,}|[0-9]+[A-Z]+", text):
        return False
    return bool(_MATHEMATICAL.search(text)) and _expression(text) is not None


@dataclass(frozen=True, slots=True)
class Comparison:
    places: int | None = None
    any_order: bool = False  # whether a bare list of numbers is a set

    def same(self, given: Structure, gold: Structure) -> bool:
        if isinstance(given, Named) and isinstance(gold, Named):
            if given.equation and gold.equation and _same_relation(given.equation, gold.equation):
                return True
            different_unknowns = len(given.name) == len(gold.name) == 1 and given.name != gold.name
            return not different_unknowns and self.same(given.value, gold.value)
        if isinstance(given, Named):
            return self.same((isinstance(gold, Relation) and given.equation) or given.value, gold)
        if isinstance(gold, Named):
            return self.same(given, (isinstance(given, Relation) and gold.equation) or gold.value)
        if isinstance(given, Interval) or isinstance(gold, Interval):
            return self._same_interval(given, gold)
        if isinstance(given, Group) and isinstance(gold, Group):
            return self._same_group(given, gold)
        if isinstance(given, Relation) and isinstance(gold, Relation):
            return _same_relation(given, gold)
        return isinstance(given, str) and isinstance(gold, str) and self._same_item(given, gold)

    def _same_interval(self, given: Structure, gold: Structure) -> bool:
        if isinstance(given, Interval) and isinstance(gold, Interval) and given.variable != gold.variable:
            return False
        first, second = (side.bounds if isinstance(side, Interval) else side for side in (given, gold))
        if not (isinstance(first, Group) and isinstance(second, Group)):
            return False
        return first.brackets == second.brackets and self._same_group(first, second)

    def _same_group(self, given: Group, gold: Group) -> bool:
        if len(given.items) != len(gold.items):
            return False
        if given.brackets == "{}" and gold.brackets not in ("{}", ""):
            return False
        if given.brackets and gold.brackets not in ("", "{}", given.brackets) and len(gold.items) == 2:
            return False  # as intervals, (1, 2) and [1, 2] differ
        if not self._is_unordered(given, gold):
            return all(map(self.same, given.items, gold.items))
        unmatched = list(given.items)
        for item in gold.items:
            match = next((index for index, other in enumerate(unmatched) if self.same(other, item)), None)
            if match is None:
                return False
            del unmatched[match]
        return True

    def _is_unordered(self, given: Group, gold: Group) -> bool:
        names = {item.name.partition("_")[0] for item in gold.items if isinstance(item, Named)}
        if gold.brackets == "{}" or (names and all(isinstance(item, Named) for item in given.items)):
            return True
        if names:
            return len(names) == 1
        return self.any_order and (not gold.brackets or (gold.brackets == "[]" and is_word_list(gold)))

    def _same_item(self, given: str, gold: str) -> bool:
        if given.replace(" ", "") == gold.replace(" ", ""):
            return True
        if (gold_quantity := as_quantity(gold)) and (given_quantity := as_quantity(given)):
            return same_quantity(given_quantity, gold_quantity, self.places)
        if is_formula(gold) or is_formula(given):
            first, second = _expression(given), _expression(gold)
            return first is not None and second is not None and equal(first, second)
        return bool(phrase_key(gold)) and phrase_key(given) == phrase_key(gold)


def is_word_list(structure: Structure) -> bool:
    return isinstance(structure, Group) and all(
        isinstance(item, str) and not as_quantity(item) and not is_formula(item) for item in structure.items
    )


def _expression(text: str) -> Expression | None:
    return parse_expression(_TRAILING_UNIT.sub("", text.strip()) if "^" in text[-5:] else text.strip())


def _group(brackets: str, parts: list[str], depth: int) -> Group:
    return Group(brackets, tuple(parse_structure(part, depth + 1) for part in parts))


def _depth_change(text: str) -> int:
    # Brackets are counted without regard to kind, because [0, 1) is balanced.
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += _depth_change(character)
        if depth < 0:
            return False
    return depth == 0


def _split(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split where the separator stands outside all brackets."""
    parts, start = [], 0
    for match in separator.finditer(text):
        if _depth_change(text[: match.start()]) == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


def _interval(text: str) -> Interval | None:
    sides, signs = [side.strip() for side in _RELATION.split(text)], _RELATION.findall(text)
    if signs and all(sign in _FLIPPED for sign in signs):
        sides, signs = sides[::-1], [_FLIPPED[sign] for sign in signs[::-1]]
    if not signs or not all(sign in "<≤" for sign in signs):
        return None
    if len(sides) == 2 and as_quantity(sides[1]):
        sides, signs = ["-∞", *sides], ["<", *signs]
    elif len(sides) == 2:
        sides, signs = [*sides, "∞"], [*signs, "<"]
    if (
        len(sides) != 3
        or not re.fullmatch(r"[^\W\d]", sides[1])
        or not (as_quantity(sides[0]) and as_quantity(sides[2]))
    ):
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Interval(sides[1], Group(brackets, (sides[0], sides[2])))


def _relation(text: str) -> Relation | Group | None:
    sides, signs = [_expression(side) for side in _RELATION.split(text)], _RELATION.findall(text)
    links = []
    for left, sign, right in zip(sides, signs, sides[1:], strict=False):
        if left is None or right is None:
            return None
        if sign in _FLIPPED:
            left, sign, right = right, _FLIPPED[sign], left
        links.append(Relation(sign, Expression("+", (left, Expression("-", (right,))))))
    if len(links) > 1:
        return Group("{}", tuple(links))
    return links[0] if links else None


def _same_relation(given: Relation, gold: Relation) -> bool:
    if given == gold:
        return True
    ratio = constant_ratio(given.difference, gold.difference) if given.sign == gold.sign else None
    return ratio is not None and (ratio > 0 or gold.sign in "=≠")
