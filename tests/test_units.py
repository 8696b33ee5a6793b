import pytest
from pydantic import TypeAdapter, ValidationError

from shardplan.config.units import (
    TYPED_BY_HAND,
    Bandwidth,
    Bytes,
    Count,
    FlopRate,
    Seconds,
    format_bytes,
    format_rate,
    format_seconds,
)

GIB = 2**30
KINDS = {"size": Bytes, "link": Bandwidth, "flops": FlopRate, "time": Seconds, "count": Count}


def read(kind, value, context=TYPED_BY_HAND):
    return TypeAdapter(KINDS[kind]).validate_python(value, context=context)


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("size", "80GiB", 80 * GIB),
        ("size", " 80 gib ", 80 * GIB),
        ("size", "80\u00a0GiB", 80 * GIB),
        ("size", "80Gi", 80 * GIB),
        ("size", "80 GB", 80 * 10**9),
        ("size", "1.5 TiB", 1536 * GIB),
        ("size", "81,920 MiB", 80 * GIB),
        ("size", "500 B", 500),
        ("size", 8e10, 80 * 10**9),
        ("size", 2**60 + 1, 2**60 + 1),
        ("link", "400 Gb/s", 50e9),
        ("link", "400 gbit/s", 50e9),
        ("link", "400Gbps", 50e9),
        ("link", "3.2 Tbit/s", 400e9),
        ("link", "400 GB/s", 400e9),
        ("link", "400 GBps", 400e9),
        ("link", "25 GiB / s", 25.0 * GIB),
        ("flops", "989 TFLOP/s", 989e12),
        ("flops", "2.25 pflops", 2.25e15),
        ("time", "5 us", 5e-6),
        ("time", "5\u00b5s", 5e-6),
        ("time", "1.5 ms", 1.5e-3),
        ("time", 0, 0.0),
        ("count", "1,024", 1024),
        ("count", "1_024", 1024),
        ("count", 1024.0, 1024),
    ],
)
def test_reads(kind, value, expected):
    amount = read(kind, value)
    assert amount == expected
    assert type(amount) is type(expected)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("link", "400 gb/s", 'ambiguous; write "400 Gbit/s" for bits or "400 GB/s" for bytes'),
        ("link", "400 GBPS", "ambiguous"),
        ("link", "400 GB", "unknown unit 'GB'"),
        ("link", "0 GB/s", "above zero"),
        ("size", "80G", 'write "80 GiB" or "80 GB"'),
        ("size", "80 GB/s", "unknown unit"),
        ("size", "1,5 GiB", "decimal mark"),
        ("size", "0,500 GiB", "decimal mark"),
        ("size", "-1 GiB", "negative"),
        ("size", "1e999 GiB", "out of range"),
        ("size", float("nan"), "out of range"),
        ("size", "plenty", "cannot read"),
        ("flops", "989 TB/s", "unknown unit"),
        ("time", "5 years", "unknown unit"),
        ("count", True, "cannot read"),
        ("count", 0, "1 or more"),
        ("count", 2.5, "whole number"),
        ("count", "4k", "whole number"),
        ("count", "2.000", "ambiguous"),
        ("count", 2**41, "limit"),
    ],
)
def test_refuses(kind, value, message):
    with pytest.raises(ValidationError, match=message):
        read(kind, value)


@pytest.mark.parametrize(
    ("kind", "value"), [("size", 80), ("size", "80"), ("link", 400), ("flops", 989), ("time", 5)]
)
def test_a_bare_number_needs_its_unit_only_when_typed(kind, value):
    with pytest.raises(ValidationError, match=f"{value} needs a unit"):
        read(kind, value)
    assert read(kind, value, context=None) == int(value)


def test_formats():
    sizes = [0, 1023, 1024, 80 * 10**9, GIB - 1, -3 * GIB // 2]
    shown = ["0 B", "1023 B", "1 KiB", "74.5 GiB", "1 GiB", "-1.5 GiB"]
    assert list(map(format_bytes, sizes)) == shown
    times = [0, 5e-6, 0.4123, 0.9999, 4000]
    assert list(map(format_seconds, times)) == ["0 s", "5 us", "412 ms", "1 s", "4000 s"]
    assert format_rate(50e9) == "50 GB/s"
    assert format_rate(989e12, "FLOP/s") == "989 TFLOP/s"
