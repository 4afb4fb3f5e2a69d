"""The reward for a JSON response."""

import json

import pytest

from orarl.errors import InputError
from tests.helpers.scoring import reward_of

ADA = {"name": "Ada", "born": {"year": 1815}, "tags": ["a", "b"], "died": None}


def test_order_fences_and_null_fields_do_not_count():
    response = '```json\n{"tags": ["b", "a"], "born": {"year": 1815.0}, "name": "Ada"}\n```'
    assert reward_of("json", response, ADA) == 1


def test_each_right_field_earns_its_share():
    response = '{"name": "Ada", "born": {"year": "1815"}}'
    assert reward_of("json", response, json.dumps(ADA)) == pytest.approx(1 / 3)


def test_text_that_is_not_json_earns_nothing():
    assert reward_of("json", "Ada", ADA) == 0


def test_a_response_that_breaks_the_schema_earns_nothing():
    assert reward_of("json", '{"name": "Ada"}', ADA, schema={"required": ["born"]}) == 0


def test_a_schema_that_refers_to_another_file_is_an_error():
    with pytest.raises(InputError, match="a line 1.*other.json"):
        reward_of("json", "{}", ADA, schema={"$ref": "other.json"})


def test_the_items_of_a_list_count_as_wholes():
    assert reward_of("json", '[{"a": 1, "b": 2}, {"a": 2, "b": 1}]', [{"a": 1, "b": 1}, {"a": 2, "b": 2}]) == 0


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("[10, 20, 30, 40]", [40, 30, 20, 10], 0),
        ('{"box": [1, 2, 4, 3]}', {"box": [1, 2, 3, 4]}, 0.5),
        ('{"lol": null}', {"people": [], "date": None}, 0),
        ('{"people": {}}', {"people": [], "date": None}, 0),
        ('{"date": []}', {"people": [], "date": None}, 0),
        ("[]", {"people": [], "date": None}, 0),
        ('{"people": []}', {"people": [], "date": None}, 1),
        ('[{"a": 1, "lol": null}]', [{"a": 1}], 2 / 3),
    ],
)
def test_numbers_keep_their_order_and_unknown_keys_and_wrong_types_cost(response, label, expected):
    assert reward_of("json", response, label) == pytest.approx(expected)


def test_a_key_that_the_instruction_names_may_be_null():
    assert reward_of("json", '{"a": 1, "b": null}', {"a": 1}, json_fields=["a", "b"]) == 1
