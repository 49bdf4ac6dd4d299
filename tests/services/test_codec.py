import collections
import contextlib
import tracemalloc
from dataclasses import dataclass
from datetime import UTC, timedelta, timezone
from zoneinfo import ZoneInfo

import msgpack
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ipc import memory_file, splicing
from ipc.codec import CodecError, decode, encode, encode_large
from ipc.large import IN_A_CALL, MIB, SMALL

zones = st.sampled_from([None, UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-3, seconds=7))])
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.sampled_from([2**64, -(2**63) - 1]),
    st.floats(allow_nan=False),
    st.text(st.characters()),
    st.just("\ud800"),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=zones),
    st.timedeltas(),
)
values = st.recursive(
    scalars | st.sets(scalars | st.tuples(scalars)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
    max_leaves=15,
)


def shape(value):
    """Equal only if the types, zones and digits are too."""
    if isinstance(value, dict):
        return [(shape(key), shape(item)) for key, item in value.items()]
    if isinstance(value, set):
        return sorted(map(repr, value))
    return (type(value), list(map(shape, value))) if isinstance(value, list | tuple) else repr(value)


@settings(max_examples=400)
@given(values)
def test_a_value_comes_back_equal_and_of_the_same_type(value):
    assert shape(decode(encode(value))) == shape(value)


@given(values, st.integers(0), st.binary(min_size=1, max_size=3))
def test_damaged_bytes_give_a_value_or_a_codec_error(value, position, noise):
    data = encode(value)
    with contextlib.suppress(CodecError):
        position %= len(data)
        decode(data[:position] + noise + data[position + 1 :])
    with pytest.raises(CodecError):
        decode(data[:-1])


def test_format_1_is_read_as_it_was_written():
    stored = bytes.fromhex("0183a16193c700070102a162c70402322e3530a163c70901010000000000000000")
    assert repr(decode(stored)) == "{'a': (1, 2), 'b': Decimal('2.50'), 'c': 18446744073709551616}"


cycle = []
cycle.append(cycle)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "builtins.object"),
        ({"a": [bytearray()]}, "bytearray"),
        (frozenset(), "frozenset"),
        (collections.Counter(), "collections.Counter"),
        ({(1, 2): 3}, "tuple cannot be a dictionary key"),
        (cycle, "contains itself"),
        pytest.param(b"x" * (SMALL.most + 1), "8 MiB", id="too large"),
    ],
)
def test_anything_else_is_refused_by_name(value, cause):
    with pytest.raises(CodecError, match=cause):
        encode(value)


@dataclass
class Point:
    x: object
    y: object


@pytest.mark.parametrize(
    ("value", "opening"),
    [
        (collections.defaultdict(list), "a value of type collections.defaultdict"),
        ({"a": [None, (1, {7: collections.defaultdict(list)})]}, "at ['a'][1][1][7], a value of type coll"),
        ([Point(1, 2)] * 20 + [Point(1, [object()])], "at [20]['y'][0], a value of type builtins.object"),
        ({"a": {(1, 2): None}}, "at ['a'], a tuple cannot be a dictionary key"),
        ({"a": {frozenset()}}, "at ['a'], a value of type builtins.frozenset"),
        ([cycle], "the value contains itself"),
    ],
)
def test_a_refusal_says_where_in_the_value(value, opening):
    with pytest.raises(CodecError) as refusal:
        encode(value)
    assert str(refusal.value).startswith(opening)


def nested(depth, inner):
    for _ in range(depth):
        inner = [inner]
    return inner


def test_the_limit_on_depth_is_exact_however_a_value_is_checked():
    for beside in ([], [None] * 20, [Point(1, 2)]):
        deepest = [*beside, nested(100, b"leaf")]
        assert decode(encode(deepest))[-1] == deepest[-1]
        with pytest.raises(CodecError, match="nested more than 100"):
            encode([*beside, nested(101, b"leaf")])


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (bytearray(), "bytearray"),
        (memoryview(b""), "memoryview"),
        (msgpack.Timestamp(1), "Timestamp"),
        (collections.OrderedDict(), "OrderedDict"),
        ({(1, 2): 3}, "tuple cannot be a dictionary key"),
        ({type("Name", (str,), {})("key"): 3}, "Name"),
        ({frozenset()}, "frozenset"),
    ],
)
def test_one_odd_item_at_the_end_of_a_long_value_is_refused(odd, cause):
    for row in ({"n": 1}, {"n": (1, 2)}):
        with pytest.raises(CodecError, match=cause):
            encode([row] * 2000 + [{"n": odd}])


def test_a_long_value_that_contains_itself_many_times_is_refused_in_little_memory():
    rows = []
    rows += [{"all": rows, "again": rows} for _ in range(5000)]
    tracemalloc.start()
    try:
        with pytest.raises(CodecError, match="contains itself"):
            encode(rows)
        assert tracemalloc.get_traced_memory()[1] < 20 * MIB
    finally:
        tracemalloc.stop()


@settings(max_examples=30, deadline=None)
@given(values)
@example([0, 127, 128, -32, -33, 2**16, 2**32, 2**64 - 1, -(2**63), "é" * 31, "x" * 256, b"", {1.5: None}])
@example(2**64)
@example("\ud800")
@example([(1,), {2}])
def test_a_value_in_a_long_one_has_the_same_bytes_and_comes_back_from_a_file(value):
    padding = [1.5] * 20_000
    file = encode_large([padding, value], IN_A_CALL, memory_file.hold)
    assert file.view()[len(encode([padding])) :].hex() == encode([value])[2:].hex()
    assert shape(decode(file)[1]) == shape(value)


def test_many_records_are_written_as_each_is_alone():
    points = [Point(n, frozenset([n])) for n in range(20)]
    assert encode(points) == splicing.list_of(list(map(encode, points)))
    with pytest.raises(CodecError, match="frozenset"):
        encode([points, frozenset()])


@pytest.mark.parametrize(("size", "version"), [(200_000, 1), (MIB, 1), (MIB + 1, 2)])
def test_bytes_in_a_call_are_in_format_1_up_to_a_mebibyte(size, version):
    value = [b"x" * size, *range(20)]
    file = encode_large(value, IN_A_CALL, memory_file.hold)
    assert (file.view()[0], decode(file)) == (version, value)
