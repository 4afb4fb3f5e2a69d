"""Convert between text and token ids. A template may write a model's control tokens, but what users wrote stays text.

A question that spells out `<|im_end|>` must not end the user's turn. So `escape` puts an invisible mark into each such
spelling before the chat template is applied. `encode` then gives the id of a control token only to the unmarked ones,
which the template wrote, and tokenises the marked ones as ordinary characters.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from orarl.algorithm.prefix_groups import common_prefix_length
from orarl.errors import InputError

# These belong to a response, and not to the chat around it. They count as text even if a tokenizer calls them special.
RESPONSE_TAGS = frozenset(("<think>", "</think>", "<tool_call>", "</tool_call>", "<answer>", "</answer>"))
# Both marks are noncharacters, which Unicode reserves for a program's internal use.
ESCAPE_MARK = "\ufdd0"
CONTROL_MARK = "\ufdd1"
BATCH_CHARACTERS = 500_000  # While it works, the tokenizer holds about a hundred bytes per token.
MIN_TEXTS_FOR_BACKEND = 16
_CONTROL_SPELLING = re.compile(r"<[|｜].+[|｜]>")  # Some tokenizers do not call all such tokens special.
_MATCHES_NOTHING = "(?!)"


class TextCodec:
    """A tokenizer that tells the text of users from that of templates."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.control_tokens: dict[int, Any] = {}  # the `AddedToken` of each id
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.content not in RESPONSE_TAGS and (token.special or _CONTROL_SPELLING.fullmatch(token.content)):
                self.control_tokens[token_id] = token
        self.special_ids = frozenset(token_id for token_id, token in self.control_tokens.items() if token.special)
        longest_first = sorted((token.content for token in self.control_tokens.values()), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    def escape(self, value: Any, keep: Sequence[str] = ()) -> Any:
        """Mark users' text, also inside lists and objects, so that `encode` finds no control token in it but `keep`."""
        if isinstance(value, dict):
            return {key: self.escape(item, keep) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, keep) for item in value]
        if not isinstance(value, str):
            return value

        def mark(match: re.Match) -> str:
            token = match[0]
            return token if token in keep else token[0] + ESCAPE_MARK + token[1:]

        return self.pattern.sub(mark, value)

    def encode(self, texts: Sequence[str], special: bool = False) -> list[np.ndarray]:
        """Return the int32 ids of each text. With `special`, the tokenizer adds its BOS token."""
        rows = []
        for batch in _split_into_batches(texts):
            for text, ids in zip(batch, self._encode_batch(batch, special), strict=True):
                if ESCAPE_MARK in text:
                    ids = self._encode_escaped(text, special)
                rows.append(np.array(ids, dtype=np.int32))
        return rows

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids without the special tokens."""
        return self.decode_all([token_id for token_id in ids if token_id not in self.special_ids])

    def decode_all(self, ids: Sequence[int]) -> str:
        """Decode every id, the special tokens included."""
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _encode_batch(self, texts: list[str], special: bool) -> list[list[int]]:
        """Encode texts with no regard to escapes. Many go straight to the Rust backend, which can skip the offsets."""
        if len(texts) < MIN_TEXTS_FOR_BACKEND or not hasattr(self.tokenizer, "backend_tokenizer"):
            return self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False)["input_ids"]

        # This call also switches off any padding and truncation in the backend.
        (first_ids,) = self.tokenizer(texts[:1], add_special_tokens=special, return_attention_mask=False)["input_ids"]
        prefix_length, prefix_ids = (0, []) if special else self._find_shared_prefix(texts, first_ids)
        suffixes = [text[prefix_length:] for text in texts]
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(suffixes, add_special_tokens=special)
        return [prefix_ids + encoding.ids for encoding in encodings]

    def _find_shared_prefix(self, texts: list[str], first_ids: list[int]) -> tuple[int, list[int]]:
        """Return the number of characters, and the ids, that all texts have before their last shared control token.

        A tokenizer splits a text at its control tokens before it does anything else, so that prefix, which is often a
        system prompt, can be encoded once. `first_ids` are the ids of the first text, on which the split is tested.
        """
        common_text = texts[0][: common_prefix_length(texts)]
        length = max((match.start() for match in self.pattern.finditer(common_text)), default=0)
        if length == 0:
            return 0, []
        suffix_ids = self.tokenizer.backend_tokenizer.encode(texts[0][length:], add_special_tokens=False).ids
        if not suffix_ids or suffix_ids[0] not in self.control_tokens or first_ids[-len(suffix_ids) :] != suffix_ids:
            return 0, []
        return length, first_ids[: -len(suffix_ids)]

    def _encode_escaped(self, text: str, special: bool) -> list[int]:
        """Encode a text that has escaped spellings. The marks change sides: the real control tokens get one."""
        backend, original_ids = self._marked_backend
        marked = self.pattern.sub(lambda match: CONTROL_MARK + match[0], text)
        ids = backend.encode(unescaped(marked), add_special_tokens=special).ids
        return [original_ids.get(token_id, token_id) for token_id in ids]

    @cached_property
    def _marked_backend(self) -> tuple[Any, dict[int, int]]:
        """A copy of the backend that knows a control token only after `CONTROL_MARK`, and its ids mapped to ours."""
        from tokenizers import AddedToken, Tokenizer

        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                "The data spells out a control token, which this tokenizer cannot keep as text. Remove it."
            )
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in self.control_tokens
        backend = Tokenizer.from_str(json.dumps(spec))
        backend.encode_special_tokens = True  # It now tokenises the spelling of a special token as ordinary text.

        marked_tokens = {
            token_id: AddedToken(
                CONTROL_MARK + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token_id, token in self.control_tokens.items()
        }
        backend.add_tokens(list(marked_tokens.values()))
        new_ids = backend.get_vocab()
        original_ids = {new_ids[token.content]: token_id for token_id, token in marked_tokens.items()}
        return backend, original_ids


def unescaped(text: str) -> str:
    """Remove the marks that `TextCodec.escape` put into a text."""
    return text.replace(ESCAPE_MARK, "")


def _split_into_batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        if batch and characters + len(text) > BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
        batch.append(text)
        characters += len(text)
    if batch:
        yield batch
