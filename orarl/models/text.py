"""Between text and ids. A template may write a model's control tokens; what users wrote stays text."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np

from orarl.errors import InputError

# Parts of a reply, not of the chat around it. They count as text even where a tokenizer calls them special.
MARKUP = frozenset(f"<{end}{tag}>" for tag in ("think", "tool_call", "answer") for end in ("", "/"))
PLAIN, CONTROL = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode keeps for a program's own use
BATCH_CHARACTERS = 500_000  # while it works, the tokenizer holds about a hundred bytes per token


class TextCodec:
    """A tokenizer that tells the text of users from that of templates."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.content not in MARKUP}
        self.hidden = frozenset(id for id, token in added.items() if token.special)
        self.controls = {
            id: token for id, token in added.items() if token.special or re.fullmatch(r"<[|｜].+[|｜]>", token.content)
        }
        spellings = sorted((token.content for token in self.controls.values()), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def escape(self, value: Any, but: Sequence[str] = ()) -> Any:
        """Users' text, also inside lists and objects, marked so that `encode` finds no control token in it."""
        if isinstance(value, dict):
            return {key: self.escape(item, but) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, but) for item in value]
        if not isinstance(value, str):
            return value
        return self.pattern.sub(
            lambda found: found[0] if found[0] in but else found[0][0] + PLAIN + found[0][1:], value
        )

    def encode(self, texts: Sequence[str], special: bool = False) -> list[np.ndarray]:
        """With `special`, the tokenizer adds its own opening token."""
        rows = []
        for batch in _batches(texts):
            plain = self._encode_plain(batch, special)
            for text, ids in zip(batch, plain, strict=True):
                rows.append(np.array(self._encode_escaped(text, special) if PLAIN in text else ids, dtype=np.int32))
        return rows

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        shown = [id for id in ids if id not in self.hidden]
        return self.tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _encode_plain(self, texts: list[str], special: bool) -> list[list[int]]:
        """Many go straight to the tokenizer's core, which is faster without offsets. The first call configures it."""
        few = len(texts) < 16 or not hasattr(self.tokenizer, "backend_tokenizer")
        rows = self.tokenizer(texts if few else texts[:1], add_special_tokens=special, return_attention_mask=False)
        if few:
            return rows["input_ids"]
        core = self.tokenizer.backend_tokenizer
        length, head = (0, []) if special else self._shared_head(texts, rows["input_ids"][0])
        rests = core.encode_batch_fast([text[length:] for text in texts], add_special_tokens=special)
        return [head + rest.ids for rest in rests]

    def _shared_head(self, texts: list[str], first_ids: list[int]) -> tuple[int, list[int]]:
        """Return the length and the ids of what all texts have before their last shared control token.

        A tokenizer splits a text at its control tokens before it does anything else, so that head is encoded once.
        """
        length = max((token.start() for token in self.pattern.finditer(commonprefix(texts))), default=0)
        rest = self.tokenizer.backend_tokenizer.encode(texts[0][length:], add_special_tokens=False).ids
        if not length or not rest or first_ids[-len(rest) :] != rest or rest[0] not in self.controls:
            return 0, []
        return length, first_ids[: -len(rest)]

    def _encode_escaped(self, text: str, special: bool) -> list[int]:
        core, originals = self._renamed
        marked = self.pattern.sub(lambda match: CONTROL + match[0], text).replace(PLAIN, "")
        return [originals.get(id, id) for id in core.encode(marked, add_special_tokens=special).ids]

    @cached_property
    def _renamed(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the control tokens only under new names, and each new id's old one."""
        from tokenizers import AddedToken, Tokenizer

        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                "The data spells out a control token, which this tokenizer cannot keep as text. Remove it."
            )
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in self.controls
        core = Tokenizer.from_str(json.dumps(spec))
        core.encode_special_tokens = True
        core.add_tokens(
            [
                AddedToken(CONTROL + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for token in self.controls.values()
            ]
        )
        new_ids = core.get_vocab()
        return core, {new_ids[CONTROL + token.content]: id for id, token in self.controls.items()}


def unescaped(text: str) -> str:
    return text.replace(PLAIN, "")


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch
