"""List what a text holds, such as its named entities or its tags. The reward is the F1 of the items."""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from orarl.data.columns import TEXT_KEYS
from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.json_fields import field_multiset, read_json
from orarl.tasks.metrics import mean
from orarl.types import Record

TYPE_KEYS = ("type", "label", "category", "class")
MAX_LISTED_TYPES = 64


class Entities(Task):
    """The response is a JSON list of texts or of objects, in any order. An item is right only as a whole."""

    name = "entities"
    max_new_tokens = 128
    logged = ("micro_f1",)
    reads = ("item_keys", "item_types")
    question_in = TEXT_KEYS
    label_in = ("entities", "tags", "keywords", "labels")

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the keys of the labels' objects, and their types, for the instruction."""
        labels = (read_json(record.answer) for record in records if "item_keys" not in record.fields)
        objects = [item for label in labels if isinstance(label, list) for item in label if isinstance(item, dict)]
        keys = list(dict.fromkeys(str(key) for item in objects for key in item))
        if not keys:
            return {}
        type_key = next((key for key in TYPE_KEYS if key in keys), None)
        types = sorted({str(item[type_key]) for item in objects if item.get(type_key) is not None})
        return {"item_keys": keys, "item_types": types if len(types) <= MAX_LISTED_TYPES else []}

    def instruct(self, record: Record) -> str:
        keys = record.fields.get("item_keys")
        if not keys:
            return "Reply with a JSON list alone, which is [] if there is nothing to list."
        instruction = f"List the entities as JSON objects with the keys {', '.join(keys)}. Reply [] if there are none."
        types = record.fields.get("item_types")
        return f"{instruction} Their types are: {', '.join(types)}." if types else instruction

    def instructs_first(self, record: Record) -> bool:
        # With its types, the instruction is longer than most sentences. A clip or an image is a longer prefix to share.
        return bool(record.fields.get("item_types")) and not record.media

    def truth(self, record: Record) -> list[Any]:
        label = read_json(record.answer)
        if not isinstance(label, list):
            raise ValueError(f'the answer {brief(record.answer)} is not a JSON list, such as ["a", "b"] or []')
        return label

    def oracle(self, record: Record) -> str:
        return json.dumps(self.truth(record), ensure_ascii=False, default=str)

    def parse(self, response: str) -> Hashable | None:
        items = _items(response)
        return None if items is None else frozenset(items.items())

    def score(self, response: str, record: Record) -> dict[str, float]:
        if _items(response) is None:
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        matched, predicted, expected = self._counts(response, record)
        f1 = 2 * matched / (predicted + expected) if predicted + expected else 1.0
        return {"overall": f1, "format": 1.0, "accuracy": float(f1 == 1)}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the figures over all items together. Unlike the reward, they give nothing for a right empty list."""
        counts = [self._counts(response, record) for response, record in zip(responses, records, strict=True)]
        matched, predicted, expected = map(sum, zip(*counts, strict=True))
        return {
            "micro_precision": matched / max(1, predicted),
            "micro_recall": matched / max(1, expected),
            "micro_f1": 2 * matched / max(1, predicted + expected),
            "valid": mean(_items(response) is not None for response in responses),
        }

    def _counts(self, response: str, record: Record) -> tuple[int, int, int]:
        """Return the numbers of items that are right, that the response lists, and that the label lists."""
        predicted = _items(response) or Counter()
        expected = _items(self.oracle(record)) or Counter()
        return (predicted & expected).total(), predicted.total(), expected.total()


def _items(text: str) -> Counter[Hashable] | None:
    """Count the items of a JSON list. Return None if the text is no such list."""
    value = read_json(text)
    return Counter(map(field_multiset, value)) if isinstance(value, list) else None
