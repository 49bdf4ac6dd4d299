"""Whatever is done to encoded values must equal the same done to decoded ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipc import splicing
from ipc.codec import CodecError, buffer_spans, decode, encode, encode_large, is_plain
from ipc.large import Limit
from ipc.splicing import Encoded

texts = st.text("aé€\0", max_size=40)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    texts,
    st.sampled_from(["\ud800", "(an array of shape (3,))"]),
    st.binary(max_size=40),
    st.decimals(allow_nan=False),
    st.dates(),
    st.integers(0, 9).map(np.int64),
)
arrays = st.integers(0, 5).map(np.arange) | st.just(np.zeros(2, dtype=[("a", "i2"), ("b", "f4")]))
values = st.recursive(
    scalars | arrays | st.sets(st.integers(0, 3)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(scalars, inner, max_size=3),
    ),
    max_leaves=6,
)


def written(value):
    """Bytes over 20 are set aside in buffers, as large ones are."""
    return encode_large(value, Limit(2**30, "", 20, 20), b"".join)


def buffer_sizes(data):
    return sorted(end - start for start, end in buffer_spans(memoryview(data)))


def same(data, value):
    return repr(decode(data)) == repr(decode(written(value)))


@given(st.lists(values, max_size=18), st.sampled_from([list, tuple]), st.integers(0, 18))
def test_a_list_comes_apart_into_its_items_from_any_place(items, kind, first):
    encoded, first = Encoded(written(kind(items))), min(first, len(items))
    assert encoded.length() == len(items)
    for found, item in zip(encoded.items(first), items[first:], strict=True):
        assert same(found, item)
        assert (is_plain(found), buffer_sizes(found)) == (
            is_plain(written(item)),
            buffer_sizes(written(item)),
        )


@given(st.dictionaries(texts, values, max_size=18))
def test_values_are_put_together_as_a_list_or_a_dict(items):
    parts = list(map(written, items.values()))
    assert same(as_list := splicing.list_of(parts), list(items.values()))
    assert same(as_dict := splicing.dict_of(list(items), parts), items)
    assert is_plain(as_list) == is_plain(as_dict) == all(map(is_plain, parts))


@given(st.dictionaries(scalars, values, max_size=3), st.lists(values, max_size=3), values, values)
def test_a_keys_value_is_read_and_replaced_and_the_rest_stays(before, items, after, new):
    whole = {**before, "the key": items, "the last": after}
    encoded = Encoded(written(whole))
    assert not Encoded(written(whole)).enter("the")
    assert encoded.enter("the key")
    assert all(same(*pair) for pair in zip(encoded.items(0), items, strict=True))
    replaced, expected = encoded.replaced(written(new)), whole | {"the key": new}
    assert same(replaced, expected)
    assert buffer_sizes(replaced) == buffer_sizes(written(expected))  # none of the old value's is left


@given(values)
def test_a_value_of_the_wrong_kind_is_refused_by_its_name(value):
    kind = "an array" if isinstance(value, np.ndarray) else "None" if value is None else type(value).__name__
    kind = kind.removesuffix("64")
    if not isinstance(value, list | tuple):
        with pytest.raises(CodecError, match=f"it is (of type )?{kind}.*, not a list"):
            Encoded(written(value)).length()
    if not isinstance(value, dict):
        with pytest.raises(CodecError, match=f"it is (of type )?{kind}.*, not a dict"):
            Encoded(written(value)).enter("k")


def test_long_lists_and_items_cross_the_readers_window():
    items = ["x" * 200_000, *range(70_000), b"y" * 65_535, [["z" * 70_000]], None]
    encoded = Encoded(memoryview(encode(items)))
    for first in (0, 1, 65_536, len(items) - 2):
        assert decode(splicing.list_of(list(encoded.items(first)))) == items[first:]
