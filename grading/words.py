"""Split text into comparable words."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from .numerals import ORDINALS, with_digits

_TOKEN = re.compile(
    r"""[一-鿿]
      | (?<![\w%)])-?[0-9]+(?:[.,:/][0-9]+)*(?:st|nd|rd|th)?(?![^\W一-鿿])
      | [^\W_一-鿿]+(?:'[a-z]{1,2}\b|\+\+?(?!\w)|\#)?
      | [&<>≤≥≠①-⑳] | [^\w\s.'"*%°()\[\]{}:!?。\\,;/-]""",
    re.VERBOSE,
)
_INITIALS = re.compile(r"\b(?:[A-Z]\.){1,3}[A-Z]\b\.?")
_NUMBER = re.compile(r"(-?[0-9.,:/]+)(?:st|nd|rd|th)?")
_MONTHS = "january february march april may june july august september october november december"
MONTHS = tuple(_MONTHS.split())
_SYNONYMS = (
    {"&": "and", "grey": "gray", "colour": "color", "centre": "center", "cannot": "not", "usa": "us"}
    | {"anticlockwise": "counterclockwise", "sept": "september"}
    | {month[:3]: month for month in MONTHS}
    | {word: str(value) for word, value in ORDINALS.items()}
)
_INFLECTION = re.compile(r"(?<=[a-z]{3})(?:(?<![su])s|ing|ed)$")


@dataclass(frozen=True, slots=True)
class Word:
    key: str  # what is compared
    start: int
    end: int


def find_words(text: str) -> list[Word]:
    """A stray accent is a token with an empty key, and no word."""
    return [Word(key, *match.span()) for match in _TOKEN.finditer(text) if (key := _key(match[0]))]


def spelled_alike(text: str) -> str:
    """Prepare a plain text for `find_words`: "U.S." is "US" and "three" is "3"."""
    return with_digits(_INITIALS.sub(lambda initials: initials[0].replace(".", ""), text))


@lru_cache(maxsize=1024)
def words(text: str) -> tuple[str, ...]:
    """A text's words without case, accents, inflection or punctuation."""
    return tuple(filter(None, map(_key, _TOKEN.findall(spelled_alike(text)))))


@lru_cache(maxsize=16384)
def _key(token: str) -> str:
    key = token.casefold()
    if key.endswith("n't"):
        return "not"
    if number := _NUMBER.fullmatch(key):
        return re.sub(r",(?=[0-9]{3})", "", number[1])
    if not key.isascii():
        key = "".join(part for part in unicodedata.normalize("NFD", key) if not unicodedata.combining(part))
    key = key.partition("'")[0]
    key = _SYNONYMS.get(key, key)
    if key.endswith("ies") and len(key) > 4:
        return key[:-3] + "y"
    key = _INFLECTION.sub("", key)
    return key.removesuffix("e") if len(key) > 4 else key


ARTICLES = frozenset(words("a an the"))
NEGATIONS = frozenset(words("not never neither nor 不 没 非"))
# Words that carry a sentence but never its answer.
FILLER = ARTICLES | frozenset(
    words(
        "is are was were be been being has have had do does did will would can could should may might must "
        "it its this that these those there here they their them he she his her we you your i my our "
        "of in on at to for from by with as about among between into than then and or but if so also "
        "which what who whom whose when where how why many much any all each both very just only indeed "
        "therefore thus hence however finally clearly likely probably approximately based according given "
        "answer final correct result conclusion question image picture photo chart graph figure diagram "
        "table shown see seen appear seem look represent correspond indicate depict show "
        "的 是 为 了 在 有"
    )
)
