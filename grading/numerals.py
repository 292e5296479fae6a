"""Rewrite numbers spelled out in English or Chinese as digits."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
ORDINALS = {word: value for value, word in enumerate(_ORDINALS.split(), 1)}
_PARTS = {"half": 2, "quarter": 4} | {word: value for word, value in ORDINALS.items() if value > 2}

_DIGIT = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{_DIGIT})\b)?|{_SMALL.replace(' ', '|')})\b"
_BELOW_1000 = rf"(?:(?:{_DIGIT}|a) hundred\b(?:(?: and)? {_BELOW_100})?|{_BELOW_100})"
_SPELLED = re.compile(
    rf"\b(?P<whole>{_BELOW_1000}(?: thousand\b(?:(?: and)? {_BELOW_1000})?)?)"
    rf"(?: point(?P<decimals>(?: (?:zero|{_DIGIT})\b)+)|[- ](?P<part>{'|'.join(_PARTS)})s?\b)?",
    re.IGNORECASE,
)
# A quick test that spares most sentences the pattern above.
_MAY_BE_SPELLED = re.compile("|".join([*_VALUES, "hundred", "half", "negative", "minus"]))
_PRONOUN_ONE = re.compile(r"(?i)\b(?:the|this|that|which|each|no|any|\w+est|correct|the only) $")
_AND_A_HALF = re.compile(r"(?<=\d) and a half\b")
_MINUS = re.compile(r"(?i)(?<!\d )\b(?:negative|minus) (?=\d)|负(?=\d)")

_CHINESE_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"两": 2}
_CHINESE_POWERS = {"十": 10, "百": 100, "千": 1000}
# Only alone or before a measure word: 三角形 (triangle) and 一定 (surely) hold no number.
_CHINESE = re.compile(
    r"[零一二两三四五六七八九十][零一二两三四五六七八九十百千]*(?=$|[。, 个只条种次人天岁倍度米元本张块辆])"
)


def with_digits(text: str) -> str:
    if _MAY_BE_SPELLED.search(text.lower()):
        text = _MINUS.sub("-", _AND_A_HALF.sub(".5", _SPELLED.sub(_from_english, text)))
    if not text.isascii():
        text = _MINUS.sub("-", _CHINESE.sub(_from_chinese, text))
    return text


def _from_english(match: re.Match[str]) -> str:
    if match[0].lower() == "one" and (
        _PRONOUN_ONE.search(match.string[: match.start()][-20:]) or match.string.startswith(" of ", match.end())
    ):
        return match[0]
    thousands = value = 0
    for word in re.findall("[a-z]+", match["whole"].lower()):
        if word == "thousand":
            thousands, value = value * 1000, 0
        elif word == "hundred":
            value = max(value, 1) * 100
        else:
            value += _VALUES.get(word, 0)
    value += thousands
    if match["part"]:
        return f"{value}/{_PARTS.get(match['part'].lower(), 1)}"
    if match["decimals"]:
        return f"{value}." + "".join(str(_VALUES.get(word, 0)) for word in match["decimals"].lower().split())
    return str(value)


def _from_chinese(match: re.Match[str]) -> str:
    total = digit = 0
    for character in match[0]:
        if character in _CHINESE_POWERS:
            total, digit = total + (digit or 1) * _CHINESE_POWERS[character], 0
        else:
            digit = digit * 10 + _CHINESE_DIGITS[character]
    return str(total + digit)
