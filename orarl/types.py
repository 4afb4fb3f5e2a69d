"""The nouns of the data path. A record is a line of the user's file; a row is one response in a batch."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

THINK = "<think>", "</think>"
MEDIA_MARK = "\ufdd2"  # where a tool's result has an image. Unicode keeps this character for a program's own use
Messages = list[dict[str, Any]]
Source = str | bytes | tuple[str | bytes, ...]  # a path, a file's bytes, or a video's frames


@dataclass(frozen=True, slots=True)
class MediaFile:
    """An image or a video, as a record names it."""

    kind: str
    source: Source
    limits: dict[str, float] = field(default_factory=dict)  # those that the record sets for itself


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a video, as the model sees it. Sampler and actor get the same frames and times from it."""

    kind: str
    source: Source
    size: tuple[int, int]  # height and width
    times: tuple[float, ...] = ()  # of a video's chosen frames, in seconds
    duration: float = 0.0


class ChatEnding(NamedTuple):
    """What a record's chat messages say about the response."""

    label_turn: dict[str, Any] | None = None  # the closing turn, where that is the label
    supervised_turns: tuple[int, ...] = ()  # the indices of earlier turns that supervised steps train on too
    assistant_prefill: str = ""  # the closing turn, where the response continues it
    demonstration: tuple[dict[str, Any], ...] = ()  # where tools are offered: the recorded turns and their results


class Thinking(NamedTuple):
    """The tags around a response's thought, and whether the prompt has already written the first."""

    opening: str = THINK[0]
    closing: str = THINK[1]
    opened: bool = False

    def split(self, response: str) -> tuple[str | None, str]:
        """Return the thought, if there is one, and what follows it. Nothing follows a thought that has not ended."""
        thought, closed, rest = response.rpartition(self.closing)
        if not closed:
            if not self.opened and not response.lstrip().startswith(self.opening):
                return None, response
            thought = response
            rest = ""
        return thought.strip().removeprefix(self.opening).strip(), rest.lstrip()


class SourceSettings(NamedTuple):
    """The settings that a record's source has in place of the run's."""

    name: str | None = None
    task: str | None = None
    reward: tuple[str, ...] = ()
    format_prompt: str | None = None
    max_new_tokens: int | None = None
    weight: float | None = None
    columns: tuple[tuple[str, Any], ...] = ()  # pairs of a field and its column, on top of `data.columns`
    label_kind: str | None = None
    closing_turn: str | None = None
    imitate_answers: bool | None = None


class Schema(NamedTuple):
    """Which column of a file holds which field, and what kind of label it has. Every row is read by it.

    A column is named as `orarl.data.columns.fold_name` spells it, after `data.columns` has been applied.
    """

    prompt: tuple[str, ...] = ("prompt",)  # one column, or Alpaca's instruction, input and history
    answer: str | None = "answer"
    chat: str | None = None  # the column of messages whose closing assistant turn is read
    closing_turn: str = "reply"  # that turn is the whole response, or its "start"
    label_kind: str = "text"  # a key of `orarl.prompts.records.schema.LABEL_KINDS`
    desirable: str | None = None  # a column that is false where the response must not be imitated
    system: str | None = "system"
    context: str | None = "context"
    options: tuple[str, ...] = ("options",)  # one column with all options, or one for each
    tools: str | None = "tools"
    task: str | None = None  # of the rows that name none
    mapped: tuple[tuple[str, Any], ...] = ()  # the part of `data.columns` that applied
    legacy: bool = False  # whether it is of one row alone, under `data.legacy_reading`


@dataclass(frozen=True, slots=True)
class Record:
    """One line of the user's data, with its fields' aliases resolved."""

    where: str  # file and row, for messages
    problem: str | Messages
    answer: Any
    task: str
    fields: dict[str, Any] = field(default_factory=dict)  # the whole line, as written
    media: tuple[MediaFile, ...] = ()
    file: int = 0  # which of the listed files it is from
    custom_task: str | None = None  # the import path of a task of the user's, of which `task` is then the name
    ending: ChatEnding = ChatEnding()
    is_whole_prompt: bool = False  # whether its problem is the whole prompt, to which no field or instruction is added
    added_text: str = ""  # once its prompt is built: what that holds besides the problem
    thinking: Thinking = Thinking()  # likewise
    source_settings: SourceSettings = SourceSettings()
    schema: Schema = Schema()  # of its file

    @property
    def source(self) -> str:
        """The name under which its metrics are logged."""
        return str(
            self.source_settings.name or self.fields.get("source") or self.fields.get("data_source") or self.task
        )

    @property
    def origin(self) -> str:
        """The file or data set that it was read from."""
        return self.where.rsplit(" ", 2)[0]

    @property
    def text(self) -> str:
        """The problem's words, whatever its form."""
        if isinstance(self.problem, str):
            return self.problem
        return "\n".join(message_text(message) for message in self.problem)

    @property
    def prompt_text(self) -> str:
        """All that the model is told."""
        return f"{self.text}\n{self.added_text}"

    def final(self, response: str) -> str:
        """Return what a task reads of a response: what follows its thought. A prefill counts if it is markup."""
        prefill = self.ending.assistant_prefill
        if any(sign in prefill for sign in "<{["):
            response = prefill + response
        return self.thinking.split(response)[1]


def message_text(message: dict[str, Any]) -> str:
    """Return a chat message's text, without its media."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


class EnvReset(NamedTuple):
    """How an episode in an environment begins. Its prompt breaks off in the user's turn, which `reset` completes.

    What `reset` says is thus the start of the response, without loss, and rows share it only where it is equal.
    """

    schemas: tuple[dict[str, Any], ...]  # of the environment's actions
    row: dict[str, Any]  # for `reset`
    seed: int | None  # None is a new one for each group
    user_text: str  # the user's turn so far
    separator: str  # between that and an observation
    last_token_text: str = ""  # the prompt's last token, which an observation may join


@dataclass(frozen=True, slots=True, eq=False)
class Prompt:
    """What a worker needs of a prompt. Two that hold the same are equal, and are computed once."""

    tokens: np.ndarray
    media: tuple[Media, ...] = ()
    repeats: np.ndarray | None = None  # how often each token stands: a video is thousands of one placeholder
    tools: tuple[str, ...] = ()  # the functions that it offers, by import path
    env_reset: EnvReset | None = None

    def __hash__(self) -> int:
        return hash((self.ids.astype("int32", copy=False).tobytes(), self.media))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Prompt):
            return NotImplemented
        if (self.media, self.tools) != (other.media, other.tools):
            return False
        return self.length == other.length and bool((self.ids == other.ids).all())

    @property
    def is_multi_turn(self) -> bool:
        """Whether its response is an episode of several turns."""
        return bool(self.tools or self.env_reset)

    @property
    def length(self) -> int:
        return len(self.tokens) if self.repeats is None else int(self.repeats.sum())

    @property
    def ids(self) -> np.ndarray:  # [P]
        return self.tokens if self.repeats is None else self.tokens.repeat(self.repeats)


class Call(NamedTuple):
    """A call of a tool, as the model or a record's teacher made it."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Turn:
    """What the model wrote; and if that held a tool call, what came of it."""

    text: str
    tool: str | None = None  # None too where the call could not be read
    result: str | None = None  # None where nothing was called
    failed: bool = False
    more: tuple[Turn, ...] = ()  # its further calls
    arguments: dict[str, Any] | None = field(default=None, hash=False)  # of the call, where it could be read
    request: str | None = None  # under `env.agent`: the messages that are new in the call which this turn answers


@dataclass(frozen=True, slots=True)
class Episode:
    """The turns of a response that could call tools, or act in an environment."""

    turns: tuple[Turn, ...]
    stopped: bool = False  # by a limit on turns or tokens, before a final turn
    opening: str = ""  # what the environment said first
    reward: float | None = None  # what the environment gave
    failure: str | None = None  # why the environment could not go on
    environment: Any = field(default=None, repr=False)  # a snapshot of it at the end
    started: bool = True  # False where the environment could not be reset
    finished: bool | None = None  # whether an OpenEnv server said that it is done; None elsewhere

    @property
    def calls(self) -> list[Turn]:
        """Every tool call, in order."""
        calls = []
        for turn in self.turns:
            if turn.result is not None:
                calls += [turn, *turn.more]
        return calls

    def as_json(self) -> dict[str, Any]:
        """Return it as JSON values, without the environment's snapshot."""
        return asdict(replace(self, environment=None))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Episode:
        """Rebuild what `as_json` returned."""
        turns = []
        for turn in saved["turns"]:
            further_calls = tuple(Turn(**call) for call in turn.get("more", ()))
            turns.append(replace(Turn(**turn), more=further_calls))
        return replace(cls(**saved), turns=tuple(turns))


class Row(NamedTuple):
    """A further row of an agent's episode: calls that extend one another, in a context of their own."""

    prompt: Prompt
    ids: list[int]
    mask: list[int]  # 0 on what the agent and the chat template wrote
    log_probs: list[float]
    media: tuple[Media, ...] = ()  # what the placeholder tokens in `ids` stand for


@dataclass(frozen=True, slots=True, eq=False)
class Oracle:
    """A record's label, written as a response."""

    text: str  # of the final turn, decoded from its ids as a sample's is
    ids: np.ndarray  # [R], EOS included
    mask: np.ndarray | None = None  # [R], 0 on what tools and the template wrote; None is all ones
    episode: Episode | None = None
    written: str = ""  # the final turn, before it was tokenised
    supervised_turns: tuple[tuple[int, int], ...] = ()  # the prompt's earlier turns, which SFT trains on too
    media: tuple[Media, ...] = ()  # what its tools returned
    prompt: Prompt | None = None  # what `ids` follow, where an agent wrote that in place of the record's prompt
    further_rows: tuple[Row, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """A record that has passed its checks, as the model gets it."""

    record: Record
    prompt: Prompt
    oracle: Oracle | None = None
