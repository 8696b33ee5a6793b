import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.errors import InputError
from shardplan.plan.names import Lookup, compress, compress_ranges, expand_ranges, family

TEMPLATES = [
    "layers.{0}.mlp.weight",
    "layers.{0}.experts.{1}:mul#2",
    "layers.{0}:add<{1}",
    "{0}.{1}.{2}",
    "fc{0}.weight",
    ":linear",
]
numbers = st.integers(0, 3)
names = st.builds(str.format, st.sampled_from(TEMPLATES), numbers, numbers, numbers)
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.3.mlp.up_proj.weight", "model.layers.*.mlp.up_proj.weight"),
        ("model.layers.3.mlp:mul#2", "model.layers.*.mlp:mul#2"),
        ("model.layers.31:add<1", "model.layers.*:add<1"),
        ("3.0.weight", "*.*.weight"),
        ("layer1.fc2.007:op.3", "layer1.fc2.007:op.3"),
        (":linear", ":linear"),
    ],
)
def test_family_replaces_only_whole_numbers_of_the_path(name, expected):
    assert family(name) == expected


def test_compress_keeps_order_and_stars_only_what_varies():
    values = {"embed": 0, "h.0.net.2.w": 1, "h.0.b": 2, "h.1.net.2.w": 1, "h.1.b": 2, "head.0": 3}
    expected = [("embed", 0), ("h.*.net.2.w", 1), ("h.*.b", 2), ("head.0", 3)]
    assert list(compress(values).items()) == expected


def test_compress_narrows_along_the_number_that_matters():
    values = {f"h.{block}.net.{layer}.w": layer for block in range(2) for layer in range(5)}
    assert compress(values) == {f"h.*.net.{layer}.w": layer for layer in range(5)}


def test_a_star_never_covers_a_name_without_a_value():
    assert compress({"h.0": 1, "h.1": 1, "h.2": None}) == {"h.0": 1, "h.1": 1}


@repeatable
@given(st.dictionaries(names, st.sampled_from([None, 0, 0, 0, 1]), min_size=10, max_size=60))
def test_each_name_matches_exactly_its_own_value(values):
    entries = compress(values)
    lookup = Lookup(entries)
    alone = [Lookup({key: value}) for key, value in entries.items()]
    for name, value in values.items():
        assert lookup.get(name) == value
        matches = [found for one in alone if (found := one.get(name)) is not None]
        assert matches == ([] if value is None else [value])


def test_the_narrowest_key_wins_and_a_star_stands_only_for_a_number():
    lookup = Lookup({"h.*.e.*": "all", "h.1.e.*": "block", "h.1.e.2": "one"})
    asked = ["h.0.e.2", "h.1.e.0", "h.1.e.2", "h.x.e.2"]
    assert list(map(lookup.get, asked)) == ["all", "block", "one", None]


def test_ten_thousand_distinct_names():
    values = {f"h.{n // 100}.experts.{n % 100}.w": n for n in range(10_000)}
    lookup = Lookup(compress(values))
    assert {name: lookup.get(name) for name in values} == values


def test_ranges_cover_consecutive_runs():
    listed = [f"h.{n}.mlp:mul" for n in [*range(56), 60, 62, 63]] + [":linear"]
    entries = ["h.{0..55}.mlp:mul", "h.60.mlp:mul", "h.{62..63}.mlp:mul", ":linear"]
    assert compress_ranges(listed) == entries
    assert expand_ranges(entries) == listed


def test_ranges_nest():
    listed = [f"h.{block}.e.{expert}" for block in range(3) for expert in range(4)]
    assert compress_ranges(listed) == ["h.{0..2}.e.{0..3}"]


@repeatable
@given(st.lists(names, min_size=10, max_size=80))
def test_ranges_round_trip(listed):
    assert sorted(expand_ranges(compress_ranges(listed))) == sorted(set(listed))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("h.{0..99999999999}:mul", "limit"),
        ("h.{0..9999}.e.{0..9999}:mul", "limit"),
        ("h.{0.." + "9" * 5000 + "}:mul", "not a range"),
        ("h.{5..2}:mul", "not a range"),
        ("h.*:mul", "not a range"),
    ],
    ids=["long", "product", "digits", "backwards", "star"],
)
def test_absurd_ranges_are_refused(entry, message):
    with pytest.raises(InputError, match=message):
        expand_ranges([entry])
