"""Quantities as people type them ("80 GiB", "400 Gbit/s") and as they are shown.

A bare number is in base units: bytes, bytes per second, FLOP/s or seconds.
"""

import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, ValidationInfo

TYPED_BY_HAND = {"typed_by_hand": True}
"""The validation context under which a bare number that must have lost its unit is refused."""

MAX_COUNT = 2**40
_MAX_QUANTITY = Decimal("1e30")
_MAX_TEXT_LENGTH = 64

_DECIMAL_PREFIXES = {prefix: 1000**n for n, prefix in enumerate(["", "k", "m", "g", "t", "p"])}
_BINARY_PREFIXES = {prefix: 1024**n for n, prefix in enumerate(["ki", "mi", "gi", "ti", "pi"], 1)}
_PREFIXES = _DECIMAL_PREFIXES | _BINARY_PREFIXES
_UNITS_PER_SECOND = {
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 10**3),
    **dict.fromkeys(["us", "μs", "usec", "microsecond", "microseconds"], 10**6),
    **dict.fromkeys(["ns", "nsec", "nanosecond", "nanoseconds"], 10**9),
}

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)"
    r"(?:[eE][+-]?\d{1,3})?)\s*(?P<unit>[^\d.,]*)"
)
_SIZE_UNIT = re.compile(r"(?P<prefix>[kmgtp]i?|)(?P<base>b|bytes?|)")
_BANDWIDTH_UNIT = re.compile(
    r"(?P<prefix>[kmgtp]i?|)(?P<base>b|bits?|bytes?)(?P<per>/s|/sec|ps)", re.IGNORECASE
)
_FLOP_RATE_UNIT = re.compile(r"(?P<prefix>[kmgtp]?)flop(?:s|s?/s|s?/sec)")


def _split(value: object, example: str) -> tuple[Decimal, str]:
    """The number, exactly, and the unit without spaces ("" when there is none)."""
    problem = f"cannot read {reprlib.repr(value)}; write it like {example}"
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(problem)
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).strip()
        match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_TEXT_LENGTH else None
        if match is None:
            comma_hint = " (the decimal mark is a point)" if re.search(r"\d,\d", text) else ""
            raise ValueError(problem + comma_hint)
        number, unit = Decimal(re.sub("[, _]", "", match["number"])), match["unit"].replace(" ", "")
    else:
        number, unit = Decimal(value), ""
    if not number.is_finite() or number > _MAX_QUANTITY:
        raise ValueError(f"the value is out of range; write it like {example}")
    if number < 0:
        raise ValueError(f"{value!r} is negative; write it like {example}")
    return number, unit


def parse_count(value: object) -> int:
    number, unit = _split(value, "1024")
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", value):
        raise ValueError(f"{value!r} is ambiguous; write the whole number without a point")
    if unit or number < 1 or number != number.to_integral_value():
        raise ValueError(f"expected a whole number of 1 or more, got {value!r}")
    if number > MAX_COUNT:
        raise ValueError(f"{value!r} is above the limit of {MAX_COUNT:,}")
    return int(number)


def parse_bytes(value: object) -> int:
    number, unit = _split(value, '"80 GiB"')
    match = _SIZE_UNIT.fullmatch(unit.lower())
    if match is None:
        raise ValueError(f"unknown unit {unit!r} for a size; use B, MB, GB, TB, MiB, GiB or TiB")
    prefix = match["prefix"]
    if prefix and prefix in _DECIMAL_PREFIXES and not match["base"]:
        stem = f"{number} {prefix.upper()}"
        raise ValueError(f'{value!r} is ambiguous; write "{stem}iB" or "{stem}B"')
    return int(number * _PREFIXES[prefix])


def _bits_or_bytes(prefix: str, base: str, per: str) -> int | None:
    """How many of the unit make a byte, or None where the letter case does not tell."""
    if len(base) > 1:
        return 8 if base.lower().startswith("bit") else 1
    if base == "B":
        return None if per == "PS" else 1
    if prefix.lower() in _BINARY_PREFIXES:
        return 1 if prefix.islower() else None
    return 8 if prefix.isupper() or per == "ps" else None


def parse_bandwidth(value: object) -> float:
    number, unit = _split(value, '"50 GB/s" or "400 Gbit/s"')
    if not unit:
        return _above_zero(number)
    match = _BANDWIDTH_UNIT.fullmatch(unit)
    if match is None:
        raise ValueError(f"unknown unit {unit!r} for a bandwidth; use GB/s, GiB/s or Gbit/s")
    per_byte = _bits_or_bytes(*match.groups())
    if per_byte is None:
        stem = f"{number} {match['prefix'].capitalize()}"
        raise ValueError(
            f'{value!r} is ambiguous; write "{stem}bit/s" for bits or "{stem}B/s" for bytes'
        )
    return _above_zero(number * _PREFIXES[match["prefix"].lower()] / per_byte)


def parse_flop_rate(value: object) -> float:
    number, unit = _split(value, '"989 TFLOP/s"')
    if not unit:
        return _above_zero(number)
    match = _FLOP_RATE_UNIT.fullmatch(unit.lower())
    if match is None:
        raise ValueError(f"unknown unit {unit!r} for a FLOP rate; use GFLOP/s, TFLOP/s or PFLOP/s")
    return _above_zero(number * _PREFIXES[match["prefix"]])


def parse_seconds(value: object) -> float:
    number, unit = _split(value, '"5 us"')
    per_second = _UNITS_PER_SECOND.get(unit.lower() or "s")
    if per_second is None:
        raise ValueError(f"unknown unit {unit!r} for a time; use s, ms, us or ns")
    return float(number / per_second)


def _above_zero(rate: Decimal) -> float:
    if float(rate) == 0:
        raise ValueError("a rate must be above zero")
    return float(rate)


def _quantity(
    parse: Callable[[object], float], bare_range: tuple[float, float], usual_unit: str
) -> BeforeValidator:
    """Validates with `parse`; a bare number typed by hand must lie in `bare_range`, or be 0."""

    def validate(value: object, info: ValidationInfo) -> float:
        amount = parse(value)
        if info.context == TYPED_BY_HAND:
            number, unit = _split(value, usual_unit)
            if number and not unit and not bare_range[0] <= amount < bare_range[1]:
                raise ValueError(f'{value} needs a unit, such as "{value} {usual_unit}"')
        return amount

    return BeforeValidator(validate)


Count = Annotated[int, BeforeValidator(parse_count)]
Bytes = Annotated[int, _quantity(parse_bytes, (1e4, math.inf), "GiB")]
Bandwidth = Annotated[float, _quantity(parse_bandwidth, (1e5, math.inf), "GB/s")]
FlopRate = Annotated[float, _quantity(parse_flop_rate, (1e6, math.inf), "TFLOP/s")]
Seconds = Annotated[float, _quantity(parse_seconds, (0, 0.5), "us")]


def _scaled(amount: float, step: int, units: Sequence[str]) -> str:
    """About three significant digits in the largest unit that keeps the number at 1 or more."""
    for unit in units:
        if round(abs(amount)) < step or unit == units[-1]:
            break
        amount /= step
    return f"{amount:.0f} {unit}" if abs(amount) >= 100 else f"{amount:.3g} {unit}"


def format_bytes(size: float) -> str:
    """Such as "74.5 GiB"."""
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def format_seconds(seconds: float) -> str:
    """Such as "412 ms"."""
    return _scaled(seconds * 1e9, 1000, ["ns", "us", "ms", "s"]) if seconds else "0 s"


def format_rate(rate: float, unit: str = "B/s") -> str:
    """Such as "50 GB/s", or "989 TFLOP/s" with `unit="FLOP/s"`."""
    return _scaled(rate, 1000, [prefix + unit for prefix in ["", "k", "M", "G", "T", "P", "E"]])
