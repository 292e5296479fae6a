"""Parse and evaluate a formula with bounded work.

SymPy's parsers pass text to `eval` and compute eagerly: `\\binom{999999}{500000}` takes most of a minute,
and only a signal, so only the main thread, can stop it. Here every size is capped, and two formulas are
equal when they agree at fixed probe points.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

Real = Fraction | float

MAX_LENGTH = 300
_MAX_DEPTH = 25
_MAX_BITS = 20_000
_MAX_FACTORIAL = 1_000
_TOLERANCE = 1e-11
# Of mixed size and sign, so that some fall inside any domain and |x| differs from x.
_PROBES = (0.3719, 0.8123, 1.7341, 4.2917, 23.117, -0.6131, -2.8373)

_TRIGONOMETRY: dict[str, Callable[[float], float]] = {
    "sin": math.sin,
    "cos": math.cos,
    "tan": math.tan,
    "cot": lambda angle: 1 / math.tan(angle),
    "sec": lambda angle: 1 / math.cos(angle),
    "csc": lambda angle: 1 / math.sin(angle),
}
_FUNCTIONS = _TRIGONOMETRY | {
    "arcsin": math.asin,
    "arccos": math.acos,
    "arctan": math.atan,
    "ln": math.log,
    "lg": math.log10,
    "log": math.log10,
    "exp": math.exp,
}
_CONSTANTS = {"π": math.pi, "e": math.e, "∞": math.inf}
_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_TOKEN = re.compile(
    r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3}(?![0-9]))?"
    rf"|\\[a-zA-Z]+|{'|'.join(_FUNCTIONS)}|[a-zA-Zα-ωΔ](?:_ ?(?:\w|\{{\w+\}}))?|\S"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?:[a-zA-Z]{4,}|(?:or|and|is|to|of|the|not|are|in)\b)")
_FUNCTION_NAME = re.compile("|".join(_FUNCTIONS))
_REPEATING_DECIMAL = re.compile(r"([0-9]+)\.([0-9]*)\\(?:overline|bar|dot)\{([0-9]+)\}")
_VARIABLE = re.compile(r"[a-zA-Zα-ωΔ]")


@dataclass(frozen=True, slots=True)
class Expression:
    """An operator with its operands, or a leaf: a numeral, constant or variable."""

    head: str
    operands: tuple["Expression", ...] = ()

    @property
    def variables(self) -> frozenset[str]:
        if self.operands:
            return frozenset().union(*(operand.variables for operand in self.operands))
        is_variable = _VARIABLE.match(self.head) and self.head not in _CONSTANTS
        return frozenset([self.head] if is_variable else [])

    def value(self, point: Mapping[str, float] | None = None) -> Real | None:
        """Exact where possible. None if undefined, too large, or in need of a variable."""
        try:
            return _evaluate(self, point or {})
        except (ArithmeticError, ValueError, KeyError):
            return None


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression | None:
    """Parse the output of `markup.plain`; None if it is not one formula."""
    if len(text) > MAX_LENGTH or _WORD.search(_FUNCTION_NAME.sub(" ", text)):
        return None
    text = _REPEATING_DECIMAL.sub(_as_fraction, text)
    try:
        return _Parser(_TOKEN.findall(text)).whole()
    except ValueError:
        return None


def close(first: Real, second: Real) -> bool:
    """Equal but for floating-point error. The test is relative, so tiny values stay distinct."""
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first == second
    try:
        return math.isclose(first, second, rel_tol=_TOLERANCE)
    except OverflowError:
        return False


def equal(first: Expression, second: Expression) -> bool:
    if first == second:
        return True
    pairs = list(_probe(first, second))
    return bool(pairs) and all(close(*pair) for pair in pairs)


def constant_ratio(first: Expression, second: Expression) -> float | None:
    """The non-zero k for which first = k * second, if there is one."""
    try:
        ratios = [float(top / bottom) for top, bottom in _probe(first, second)]
    except ArithmeticError:
        return None
    if len(ratios) > 1 and ratios[0] and all(close(ratio, ratios[0]) for ratio in ratios):
        return ratios[0]
    return None


def _probe(first: Expression, second: Expression) -> Iterator[tuple[Real, Real]]:
    names = sorted(first.variables | second.variables)
    for turn, probe in enumerate(_PROBES if names else _PROBES[:1]):
        point = {name: probe * (1 + math.sin(7 * index + turn * index**2) / 3) for index, name in enumerate(names)}
        left, right = first.value(point), second.value(point)
        if left is not None and right is not None:
            yield left, right


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeated = decimal.groups()
    return f"({whole}.{fixed}0+{repeated}/{'9' * len(repeated)}{'0' * len(fixed)})"


def _is_numeral(token: str) -> bool:
    return token.isascii() and token.lstrip(".")[:1].isdigit()


def _node(head: str, *operands: Expression) -> Expression:
    return Expression(head, operands)


class _Parser:
    """Recursive descent; raises ValueError on anything else than a formula."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]
        self._depth = 0
        self._in_bars = False
        self._in_angle = False

    def whole(self) -> Expression:
        expression = self._sum()
        self._expect("")
        return expression

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        if found:
            self._take()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise ValueError(token)

    def _sum(self) -> Expression:
        terms = [self._product()]
        while self._peek() in ("+", "-"):
            terms.append(self._product())
        return terms[0] if len(terms) == 1 else _node("+", *terms)

    def _product(self) -> Expression:
        factors = [self._signed(self._power)]
        while True:
            if self._accept("*"):
                factors.append(self._signed(self._power))
            elif self._accept("/"):
                factors.append(_node("/", Expression("1"), self._signed(self._power)))
            elif self._factor_follows():
                factors.append(self._power())
            else:
                return factors[0] if len(factors) == 1 else _node("*", *factors)

    def _factor_follows(self) -> bool:
        # Never a numeral: "3 4" is a list and "T2" a name.
        token = self._peek()
        if token == "|":
            return not self._in_bars
        return token in ("(", "{", "[", "√", r"\frac", r"\binom") or bool(_VARIABLE.match(token))

    def _signed(self, operand: Callable[[], Expression]) -> Expression:
        self._accept("+")
        return _node("-", operand()) if self._accept("-") else operand()

    def _power(self) -> Expression:
        base = self._atom()
        if self._accept("!"):
            base = _node("!", base)
        if self._accept("°") and self._in_angle:
            base = _node("/", _node("*", base, Expression("π")), Expression("180"))
        return _node("^", base, self._signed(self._atom)) if self._accept("^") else base

    def _atom(self) -> Expression:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        atom = self._atom_from(self._take())
        self._depth -= 1
        return atom

    def _atom_from(self, token: str) -> Expression:
        if _is_numeral(token):
            return self._numeral(token)
        if token in _CLOSERS:
            inner = self._sum()
            self._expect(_CLOSERS[token])
            return inner
        if token == "|" and not self._in_bars:
            self._in_bars = True
            inner = self._sum()
            self._expect("|")
            self._in_bars = False
            return _node("abs", inner)
        if token in (r"\frac", r"\binom"):
            return _node("/" if token == r"\frac" else "binom", self._atom(), self._atom())
        if token == "√":
            degree = self._atom() if self._peek() == "[" else Expression("2")
            return _node("^", self._atom(), _node("/", Expression("1"), degree))
        if token in _FUNCTIONS:
            return self._call(token)
        if token in _CONSTANTS or _VARIABLE.match(token):
            return Expression(re.sub("[{} ]", "", token))
        raise ValueError(token)

    def _numeral(self, token: str) -> Expression:
        ahead = " ".join(self._tokens[:-8:-1])
        if token.isdigit() and re.fullmatch(r"\\frac \{ \d+ \} \{ \d+ \}", ahead):
            return _node("+", Expression(token), self._atom())  # a mixed number
        return Expression(token)

    def _call(self, name: str) -> Expression:
        base = self._atom() if name == "log" and self._accept("_") else None
        exponent = self._atom() if self._accept("^") else None
        outer, self._in_angle = self._in_angle, name in _TRIGONOMETRY
        if self._peek() in _CLOSERS:
            argument = self._atom()
        else:
            argument = self._power()
            while _VARIABLE.match(self._peek()) and self._peek() not in _FUNCTIONS:
                argument = _node("*", argument, self._power())
        self._in_angle = outer
        call = _node("/", _node("ln", argument), _node("ln", base)) if base else _node(name, argument)
        return _node("^", call, exponent) if exponent else call


def _evaluate(expression: Expression, point: Mapping[str, float]) -> Real:
    head = expression.head
    if not expression.operands:
        if _is_numeral(head):
            return Fraction(head)
        return _CONSTANTS[head] if head in _CONSTANTS else point[head]
    result, *others = (_evaluate(operand, point) for operand in expression.operands)
    if not others:
        return _apply_unary(head, result)
    for other in others:
        result = _apply_binary(head, result, other)
        if _bits(result) > _MAX_BITS or (isinstance(result, float) and not math.isfinite(result)):
            raise OverflowError
    return result


def _apply_unary(head: str, operand: Real) -> Real:
    if head == "-":
        return -operand
    if head == "abs":
        return -operand if operand < 0 else operand
    if head == "!":
        return Fraction(math.factorial(_small_integer(operand)))
    result = _FUNCTIONS[head](float(operand))
    return 0.0 if head in _TRIGONOMETRY and abs(result) < _TOLERANCE else result


def _apply_binary(head: str, left: Real, right: Real) -> Real:
    if head == "+":
        return Fraction(0) if close(left, -right) else left + right
    if head == "*":
        return left * right
    if head == "/":
        return left / right
    if head == "binom":
        return Fraction(math.comb(_small_integer(left), _small_integer(right)))
    return _raise_to(left, right)


def _raise_to(base: Real, exponent: Real) -> Real:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        if _bits(base) * abs(exponent) > _MAX_BITS:
            raise OverflowError
        return base**exponent.numerator
    if base < 0 and isinstance(exponent, Fraction) and exponent.denominator % 2:
        return math.pow(-base, exponent) * (-1 if exponent.numerator % 2 else 1)
    result = math.pow(base, exponent)
    if base and not result:
        raise OverflowError  # an underflow must not pass for zero
    return result


def _bits(number: Real) -> int:
    if isinstance(number, float):
        return 0
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _small_integer(number: Real) -> int:
    if not 0 <= number <= _MAX_FACTORIAL or number != int(number):
        raise ValueError(number)
    return int(number)
