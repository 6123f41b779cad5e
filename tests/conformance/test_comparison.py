"""The comparison misses no change, and allows just the freedom that spec/cases.md gives."""

import copy
import hashlib

import pytest

from ptfmt._conformance.cases import TIERS
from ptfmt._conformance.comparison import MalformedError, difference
from tests.support.conformance import BY_NAME, VALID


def value_of(name):
    return copy.deepcopy(BY_NAME[f"valid/{name}"].value)


def slots(value):
    """Every place in a description that holds a string, a number or a boolean."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from slots(item)
        else:
            yield value, key


def altered(key, item):
    if key in ("data", "sha256"):
        return item[:-1] + ("1" if item.endswith("0") else "0") if item else "00"
    if isinstance(item, str):
        return "12345"
    return not item if isinstance(item, bool) else item + 1


def is_noticed(expected, actual, **options):
    try:
        return difference(expected, actual, **options) is not None
    except MalformedError:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
def test_a_change_to_any_field_is_noticed(tier):
    for case in (case for case in VALID if case.tier == tier):
        actual = copy.deepcopy(case.value)
        assert difference(case.value, actual, strict=True) is None
        places = list(slots(actual))
        for holder, key in places[:: 1 + len(places) // 30]:
            if key not in ("storage", "id", "to"):  # These are labels, and have their own tests.
                item, holder[key] = holder[key], altered(key, holder[key])
                assert is_noticed(case.value, actual), (case.name, key, item)
                holder[key] = item


def test_details_may_be_left_out_unless_strict():
    expected, actual = value_of("views/transposed"), value_of("views/transposed")
    del actual["items"][0][1]["details"]
    assert difference(expected, actual) is None
    assert "no detail stride" in difference(expected, actual, strict=True)


def test_a_hash_stands_for_the_data():
    expected, actual = value_of("dense/vector"), value_of("dense/vector")
    tensor = actual["items"][0][1]
    data = bytes.fromhex(tensor.pop("data"))
    assert "no data" in difference(expected, actual)
    tensor["sha256"] = hashlib.sha256(data).hexdigest()
    assert difference(expected, actual) is None
    tensor["sha256"] = hashlib.sha256(data[::-1]).hexdigest()
    assert "sha256" in difference(expected, actual)


def test_values_invented_for_a_meta_tensor_are_wrong():
    actual = value_of("meta/matrix")
    actual["items"][0][1]["data"] = "00" * 24
    assert "has data" in difference(value_of("meta/matrix"), actual)


def test_dict_order_counts_only_if_strict():
    expected, actual = value_of("dense/state_dict_linear"), value_of("dense/state_dict_linear")
    actual["items"].reverse()
    assert difference(expected, actual) is None
    assert difference(expected, actual, strict=True)


def test_storage_labels_are_free_but_sharing_is_not():
    def labelled(*labels):
        tensor = value_of("dense/vector")["items"][0][1]
        return {"type": "list", "items": [tensor | {"details": {"storage": n}} for n in labels]}

    assert difference(labelled(0, 0, 1), labelled("b", "b", "a")) is None
    assert "shares" in difference(labelled(0, 0, 1), labelled(0, 1, 2))
    assert "shares" in difference(labelled(0, 0, 1), labelled(0, 0, 0))


def test_references_are_followed():
    one, two = ({"type": "int", "value": text} for text in "12")

    def twice(first, second):
        return {"type": "list", "items": [first, second]}

    shared = twice(twice(one, two) | {"id": 7}, {"type": "ref", "to": 7})
    assert difference(shared, twice(twice(one, two), twice(one, two))) is None
    assert difference(twice(twice(one, two), twice(two, one)), shared)


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [("100.0", "1e2", True), ("nan", "NaN", True), ("0.0", "-0.0", False), ("inf", "-inf", False)],
)
def test_floats_are_compared_as_doubles(expected, actual, same):
    found = difference({"type": "float", "value": expected}, {"type": "float", "value": actual})
    assert (found is None) == same


def test_a_flat_listing_must_be_whole_and_invent_nothing():
    expected = value_of("dense/state_dict_linear")
    items = [[key["value"], node] for key, node in expected["items"]]

    def listing(items):
        return difference(expected, {"type": "tensors", "items": items})

    assert listing(items) is None
    assert "left out" in listing(items[1:])
    assert "not in the file" in listing(
        [*items, ["extra", value_of("dense/vector")["items"][0][1]]]
    )
    assert listing([[items[0][0], items[1][1]], [items[1][0], items[0][1]], *items[2:]])
