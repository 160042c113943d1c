"""Small changes to a JSON value, which leave most of it valid."""

from hypothesis import strategies as st
from msgspec import Raw

REMOVED = object()
PLAIN_VALUES = [REMOVED, None, True, -1, "", "x", [], [[]], {}]
# Python cannot hold these, or cannot write them as JSON.
AWKWARD_VALUES = [Raw(b"1e999"), Raw(b"9" * 5000), Raw(b'"\\ud83d"'), Raw(b'"\\u0000"'), 2**64, 1e308, 0.5]
AWKWARD_VALUES += [Raw(b'{"a":' * depth + b"1" + b"}" * depth) for depth in (400, 960, 5000)]


def places(value, path=()):
    """The path to everything inside the value, and what is there."""
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key), child
        yield from places(child, (*path, key))


def replaced(value, path, new):
    key, *rest = path
    copy = value.copy()
    if rest:
        copy[key] = replaced(value[key], rest, new)
    elif new is REMOVED:
        del copy[key]
    else:
        copy[key] = new
    return copy


@st.composite
def mutated(draw, original, donors):
    """`original` with up to four changes. Parts of `donors` make the likeliest wrong values."""
    values = st.one_of(
        st.sampled_from([part for _, part in places(donors)]),
        st.sampled_from(PLAIN_VALUES),
        st.sampled_from(AWKWARD_VALUES),
        st.text(max_size=8) | st.integers(),
    )
    value = original
    for _ in range(draw(st.integers(1, 4))):
        path, old = draw(st.sampled_from(list(places(value))))
        reordered = (
            st.lists(st.sampled_from(old), max_size=8) if old and isinstance(old, list) else st.nothing()
        )
        value = replaced(value, path, draw(reordered | values))
    return value
