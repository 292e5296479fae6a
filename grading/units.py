"""Units of measurement that the grader can tell apart and convert."""

import re
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class Unit:
    dimension: str
    size: Fraction
    power: int = 1


# Dimension -> size in its base unit -> names. Names of three letters or more match in any case or plural.
_TABLE = {
    "length": {
        "1e-9": "nm nanometer nanometre",
        "0.001": "mm millimeter millimetre 毫米",
        "0.01": "cm centimeter centimetre 厘米",
        "0.1": "dm decimeter decimetre 分米",
        "1": "m meter metre 米",
        "1000": "km kilometer kilometre 千米 公里",
        "0.0254": "in inch inches",
        "0.3048": "ft foot feet",
        "0.9144": "yd yard",
        "1609.344": "mi mile",
        "1852": "海里",
    },
    "mass": {
        "0.001": "mg milligram",
        "1": "g gram 克",
        "1000": "kg kilogram 千克 公斤",
        "1e6": "ton tonne 吨",
        "453.59237": "lb lbs pound",
        "28.349523125": "oz ounce",
    },
    "time": {
        "0.001": "ms millisecond",
        "1": "s sec second 秒",
        "60": "min minute 分钟",
        "3600": "h hr hrs hour 小时",
        "86400": "day 天",
        "604800": "week",
    },
    "calendar": {"1": "month", "12": "year 年"},
    "capacity": {
        "0.001": "ml mL milliliter millilitre 毫升",
        "1": "L liter litre 升",
        "3.785411784": "gal gallon",
    },
    "speed": {"1": "m/s", "5/18": "km/h kph", "0.44704": "mph"},
    "acceleration": {"1": "m/s^2 m/s^{2}"},
    "angle": {"1": "° deg degree 度"},
    "radians": {"1": "rad radian"},
    "celsius": {"1": "°C"},
    "fahrenheit": {"1": "°F"},
    "money": {"1": "dollar USD", "0.01": "cent ¢"},
    "euros": {"1": "euro €"},
    "yuan": {"1": "yuan 元"},
    "force": {"1": "N newton", "1000": "kN"},
    "energy": {"1": "J joule", "1000": "kJ"},
    "power": {"1": "W watt", "1000": "kW"},
    "voltage": {"0.001": "mV", "1": "V volt", "1000": "kV"},
    "current": {"0.001": "mA", "1": "A amp ampere"},
    "resistance": {"1": "Ω ohm", "1000": "kΩ"},
    "frequency": {"1": "Hz hertz", "1000": "kHz"},
    "pressure": {"1": "Pa pascal", "1000": "kPa"},
    "kelvin": {"1": "K kelvin"},
}
_UNITS = {
    name: Unit(dimension, Fraction(size))
    for dimension, sizes in _TABLE.items()
    for size, names in sizes.items()
    for name in names.split()
}
_NAMES = "|".join(
    f"(?ai:{name}s?)" if len(name) > 2 and name.isalpha() else re.escape(name)
    for name in sorted(_UNITS, key=len, reverse=True)
)
_UNIT = re.compile(
    rf" ?(?:(?P<square>square |sq\.? |平方)|(?P<cubic>cubic |立方))?(?!in [\w(])(?P<name>{_NAMES})"
    r"(?:(?<![A-Za-z])|(?![A-Za-z]))(?: ?\^ ?\{?(?P<power>[23])\}?)?"
)
_COMPOUND = re.compile(r"[-*/]([A-Za-z]{1,3}\b(?:\^\{?[23]\}?)?)")  # N-m, kg/m^3


def read_unit(text: str, position: int) -> tuple[Unit | None, int]:
    """The unit that starts at `position`, if any, and where it ends."""
    match = _UNIT.match(text, position)
    if not match:
        return None, position
    name = match["name"]
    spellings = (name, name.lower(), name.lower().removesuffix("s"), name.upper().removesuffix("S"))
    unit = next(_UNITS[spelling] for spelling in spellings if spelling in _UNITS)
    power = 2 if match["square"] else 3 if match["cubic"] else int(match["power"] or 1)
    if compound := _COMPOUND.match(text, match.end()) if match[0].startswith(" ") else None:
        return Unit(f"{unit.dimension}{power} {compound[1].lower()}", unit.size**power), compound.end()
    if unit.dimension == "capacity":
        return Unit("length", unit.size / 1000, 3), match.end()
    return Unit(unit.dimension, unit.size**power, power), match.end()
