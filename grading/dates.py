"""Write dates, clock times and ranges one way, so that they can be compared as text."""

import re

from .words import MONTHS

_MONTH = "|".join(f"{month[:3]}(?:{month[3:]})?" for month in MONTHS)
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_YEAR = "(?P<year>[0-9]{4})"
# 03/04/2020 is left as typed: nothing says which number is the month.
_DATES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"\b(?P<month>{_MONTH})\.? {_DAY},? {_YEAR}\b",
        rf"\b{_DAY} (?:of )?(?P<month>{_MONTH})\.?,? {_YEAR}\b",
        rf"\b{_YEAR}[-/年](?P<month>[0-9]{{1,2}})[-/月]{_DAY}(?:日|\b)",
    )
]
_MONTH_NUMBERS = {month[:3]: number for number, month in enumerate(MONTHS, 1)}
_HALF_DAY = re.compile(r"(?i)(?<![0-9:.])([01]?[0-9])(?:[:.]([0-5][0-9]))? ([ap])m\b")
_O_CLOCK = re.compile(r"(?<![0-9:])([0-9]{1,2})(?::00)? o'clock")
_PADDED_HOUR = re.compile(r"(?<![0-9:])0(?=[0-9]:[0-5][0-9])")
_SPACED_COLON = re.compile(r"(?<=[0-9]) ?: ?(?=[0-9])")
_RANGE = re.compile(r"(?:(?<=[0-9])|(?<=[0-9]%))(?: to | ?[-~] ?)(?=[0-9])")


def with_standard_dates(text: str) -> str:
    for pattern in _DATES:
        text = pattern.sub(_date, text)
    text = _HALF_DAY.sub(lambda time: f"{int(time[1])}:{time[2] or '00'} {time[3].lower()}m", text)
    text = _PADDED_HOUR.sub("", _O_CLOCK.sub(r"\1:00", _SPACED_COLON.sub(":", text)))
    return _RANGE.sub("-", text)


def _date(match: re.Match[str]) -> str:
    month = _MONTH_NUMBERS.get(match["month"][:3].lower()) or int(match["month"])
    return f"{match['year']}/{month:02}/{int(match['day']):02}"
