"""Respond with JSON. Each field that is right earns its share, and a response that breaks the schema earns nothing."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from orarl.data.columns import TEXT_KEYS
from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean
from orarl.tasks.parsing import strip_code_fence
from orarl.types import Record

MAX_LISTED_KEYS = 64  # With more keys than this, the instruction lists none.
MAX_DEPTH = 32  # What is nested deeper counts as one value.


class JsonFields(Task):
    """The response is a JSON object or list, and the reward is the F1 of its fields."""

    name = "json"
    may_hang = True  # A schema's `pattern` is a regular expression, which may backtrack for ever.
    reads = ("schema", "json_fields")
    question_in = TEXT_KEYS
    label_in = ("json", "label", "target")

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the keys of all labels together, so that a prompt does not give away which ones its label has."""
        keys: dict[str, None] = {}  # a set that keeps its order
        for record in records:
            if record.fields.get("schema") is not None or "json_fields" in record.fields:
                continue
            label = read_json(record.answer)
            if isinstance(label, dict):
                keys |= dict.fromkeys(label)
        return {"json_fields": list(keys)} if 0 < len(keys) <= MAX_LISTED_KEYS else {}

    def instruct(self, record: Record) -> str:
        schema = _schema_text(record)
        if schema:
            return f"Reply with JSON alone, which follows this schema: {schema}"
        keys = record.fields.get("json_fields")
        if keys:
            return f"Reply with JSON alone. Its keys are among: {', '.join(map(str, keys))}."
        return "Reply with JSON alone."

    def truth(self, record: Record) -> Any:
        label = read_json(record.answer)
        if label is None:
            raise ValueError(f"the answer {brief(record.answer)} is not a JSON object or list")
        violation = _schema_violation(label, record)
        if violation:
            raise ValueError(f"the answer breaks its schema: {brief(violation)}")
        return label

    def oracle(self, record: Record) -> str:
        return json.dumps(self.truth(record), ensure_ascii=False, default=str)

    def parse(self, response: str) -> Hashable | None:
        value = read_json(response)
        return None if value is None else field_multiset(value)

    def score(self, response: str, record: Record) -> dict[str, float]:
        predicted = read_json(response)
        if predicted is None or _schema_violation(predicted, record):
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        label = json.loads(self.oracle(record))  # A label from a table may hold values that JSON lacks, such as dates.
        if type(predicted) is not type(label):
            return {"overall": 0.0, "format": 1.0, "accuracy": 0.0}

        known_keys = _all_keys(label) | _all_keys(read_json(_schema_text(record)))
        known_keys.update(map(str, record.fields.get("json_fields") or ()))
        predicted_fields = Counter(_fields(predicted))
        label_fields = Counter(_fields(label))
        total = predicted_fields.total() + label_fields.total() + _count_empty_mistakes(predicted, label, known_keys)
        f1 = 2 * (predicted_fields & label_fields).total() / total if total else 1.0
        return {"overall": f1, "format": 1.0, "accuracy": float(f1 == 1)}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scores = [self.score(response, record) for response, record in zip(responses, records, strict=True)]
        return {
            "field_f1": mean(score["overall"] for score in scores),
            "exact_match": mean(score["accuracy"] for score in scores),
            "valid": mean(score["format"] for score in scores),
        }


def read_json(value: Any) -> dict | list | None:
    """Return an object or a list, from itself or from its text. Return None for anything else."""
    if isinstance(value, str):
        try:
            value = json.loads(strip_code_fence(value))
        except (ValueError, RecursionError):
            return None
    return value if isinstance(value, dict | list) else None


def _fields(value: Any, path: tuple = ()) -> Iterator[Hashable]:
    """Yield the fields of a value, each with its path. A field is one plain value, or one item of a list.

    `{"name": "Ada", "died": null, "pets": [{"kind": "cat", "age": 3}]}` has two fields: the name and the pet. A null is
    an absent field. An item counts as a whole, as otherwise two pets could swap their ages at no cost. The order of a
    list matters only for its numbers, whose index is part of their path.
    """
    if isinstance(value, dict) and len(path) < MAX_DEPTH:
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, list) and len(path) < MAX_DEPTH:
        for index, item in enumerate(value):
            position = index if type(item) in (int, float) else None
            yield path, field_multiset(item, (*path, position))
    elif value is not None:
        plain = value if isinstance(value, int | float) else " ".join(str(value).split())
        yield path, isinstance(value, bool), plain  # The flag is needed because True == 1 in Python.


def field_multiset(value: Any, path: tuple = ()) -> frozenset:
    """Return a value's fields in a form that can be hashed, and that is equal for values which score alike."""
    return frozenset(Counter(_fields(value, path)).items())


def _all_keys(value: Any, depth: int = 0) -> set[str]:
    """Return the keys of all objects in a value."""
    if not isinstance(value, dict | list) or depth > MAX_DEPTH:
        return set()
    keys = set(value) if isinstance(value, dict) else set()
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        keys |= _all_keys(item, depth + 1)
    return keys


def _count_empty_mistakes(predicted: Any, label: Any, known_keys: set[str], depth: int = 0) -> int:
    """Count the mistakes that hold no field, and so would cost nothing in the F1.

    They are an unknown key with an empty value, and an empty list or object where the label has another type.
    """
    if not isinstance(predicted, dict | list) or depth > MAX_DEPTH:
        return 0
    if isinstance(predicted, list):
        return sum(_count_empty_mistakes(item, None, known_keys, depth + 1) for item in predicted)
    expected = label if isinstance(label, dict) else {}
    count = 0
    for key, item in predicted.items():
        has_wrong_type = item is not None and key in expected and type(item) is not type(expected[key])
        is_mistake = key not in known_keys or has_wrong_type
        if is_mistake and not any(_fields(item)):
            count += 1
        else:
            count += _count_empty_mistakes(item, expected.get(key), known_keys, depth + 1)
    return count


def _schema_text(record: Record) -> str | None:
    schema = record.fields.get("schema")
    if schema is None or isinstance(schema, str):
        return schema
    return json.dumps(schema, ensure_ascii=False)


def _schema_violation(value: Any, record: Record) -> str | None:
    """Return the first way in which a value breaks the record's schema, if the record has one."""
    try:
        schema = _schema_text(record)
        if not schema:
            return None
        violation = next(_make_validator(schema).iter_errors(value), None)
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:  # json, jsonschema and referencing each have errors of their own.
        reason = str(error).splitlines()[0]
        raise InputError(f"{record.where}: its schema cannot be used: {reason}. Mend it.") from error
    return None if violation is None else violation.message


@lru_cache(maxsize=256)
def _make_validator(schema_text: str) -> Any:
    import jsonschema
    import referencing

    schema = json.loads(schema_text)
    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    # With an empty registry, a `$ref` fetches nothing from the network.
    return validator_class(schema, registry=referencing.Registry())
