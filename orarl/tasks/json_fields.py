"""Reply with JSON. Each field that is right earns its share, and a reply that breaks the schema earns nothing."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from orarl.data.columns import TEXT_KEYS
from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean, unfenced
from orarl.types import Record

MOST_KEYS = 64  # that the instruction lists
MAX_DEPTH = 32  # what is nested deeper counts as one value


def _read(value: Any) -> dict | list | None:
    try:
        value = json.loads(unfenced(value)) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _fields(value: Any, path: tuple = ()) -> Iterator[Hashable]:
    """Each plain value with its path. A null field is an absent one, and in a list only numbers have a place."""
    if isinstance(value, dict) and len(path) < MAX_DEPTH:
        yield from (field for key, item in value.items() for field in _fields(item, (*path, key)))
    elif isinstance(value, list) and len(path) < MAX_DEPTH:
        for index, item in enumerate(value):  # an item counts as a whole, or values could be swapped between two
            place = index if type(item) in (int, float) else None
            yield path, frozenset(Counter(_fields(item, (*path, place))).items())
    elif value is not None:
        plain = value if isinstance(value, int | float) else " ".join(str(value).split())
        yield path, isinstance(value, bool), plain


def _keys(value: Any, depth: int = 0) -> set[str]:
    """Return the keys of all objects in a value."""
    if not isinstance(value, dict | list) or depth > MAX_DEPTH:
        return set()
    items = value.values() if isinstance(value, dict) else value
    return set(value if isinstance(value, dict) else ()).union(*(_keys(item, depth + 1) for item in items))


def _empty_mistakes(given: Any, true: Any, known: set[str], depth: int = 0) -> int:
    """Count the mistakes that hold no field: an unknown key, and an empty list or object in place of another type."""
    if not isinstance(given, dict | list) or depth > MAX_DEPTH:
        return 0
    if isinstance(given, list):
        return sum(_empty_mistakes(item, None, known, depth + 1) for item in given)
    expected = true if isinstance(true, dict) else {}
    count = 0
    for key, item in given.items():
        has_wrong_type = item is not None and key in expected and type(item) is not type(expected[key])
        if (key not in known or has_wrong_type) and not any(_fields(item)):
            count += 1
        else:
            count += _empty_mistakes(item, expected.get(key), known, depth + 1)
    return count


@lru_cache(maxsize=256)
def _validator(schema: str) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(parsed := json.loads(schema))
    kind.check_schema(parsed)
    return kind(parsed, registry=referencing.Registry())  # so that a $ref fetches nothing


def _schema(record: Record) -> str | None:
    schema = record.fields.get("schema")
    return schema if schema is None or isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)


def _breach(value: Any, record: Record) -> str | None:
    try:
        errors = _validator(schema).iter_errors(value) if (schema := _schema(record)) else iter(())
        return next((error.message for error in errors), None)
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:  # json's, jsonschema's and referencing's own
        raise InputError(
            f"{record.where}: its schema cannot be used: {str(error).splitlines()[0]}. Mend it."
        ) from error


class JsonFields(Task):
    name = "json"
    question_in, label_in = TEXT_KEYS, ("json", "label", "target")
    reads = "schema", "json_fields"
    may_hang = True  # in a schema's pattern

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """From all labels, so that a prompt does not give away which fields its own label has."""
        labels = (_read(r.answer) for r in records if r.fields.get("schema") is None and "json_fields" not in r.fields)
        keys = Counter(key for label in labels if isinstance(label, dict) for key in label)
        return {"json_fields": list(keys)} if 0 < len(keys) <= MOST_KEYS else {}

    def instruct(self, record: Record) -> str:
        if schema := _schema(record):
            return f"Reply with JSON alone, which follows this schema: {schema}"
        keys = record.fields.get("json_fields")
        return "Reply with JSON alone." + (f" Its keys are among: {', '.join(map(str, keys))}." if keys else "")

    def truth(self, record: Record) -> Any:
        if (label := _read(record.answer)) is None:
            raise ValueError(f"the answer {brief(record.answer)} is not a JSON object or list")
        if breach := _breach(label, record):
            raise ValueError(f"the answer breaks its schema: {brief(breach)}")
        return label

    def oracle(self, record: Record) -> str:
        return json.dumps(self.truth(record), ensure_ascii=False, default=str)

    def parse(self, response: str) -> Hashable | None:
        return None if (value := _read(response)) is None else frozenset(Counter(_fields(value)).items())

    def score(self, response: str, record: Record) -> dict[str, float]:
        if (value := _read(response)) is None or _breach(value, record):
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        label = json.loads(self.oracle(record))
        if type(value) is not type(label):
            return {"overall": 0.0, "format": 1.0, "accuracy": 0.0}
        known = _keys(label) | _keys(_read(_schema(record))) | set(map(str, record.fields.get("json_fields") or ()))
        given, true = Counter(_fields(value)), Counter(_fields(label))
        total = given.total() + true.total() + _empty_mistakes(value, label, known)
        f1 = 2 * (given & true).total() / total if total else 1.0
        return {"overall": f1, "format": 1.0, "accuracy": float(f1 == 1)}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scores = list(map(self.score, responses, records))
        names = {"field_f1": "overall", "exact_match": "accuracy", "valid": "format"}
        return {name: mean(own[key] for own in scores) for name, key in names.items()}
