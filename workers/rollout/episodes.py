"""Play episodes. Each goes on as soon as its turn or its tool call has ended. A plain response is one turn.

An episode is written as a generator, so that it reads from top to bottom although hundreds are under way. It yields
what it waits for: a `Request` for the engine, or the `Future` of a call. `_Scheduler` sends the result back in.
"""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from orarl.data.media.frames import MediaError
from orarl.data.media.plan import plan_media
from orarl.data.settings import MediaLimits
from orarl.envs.base import EnvFailure, EpisodeEnd
from orarl.envs.pool import EnvPool, EnvSession
from orarl.envs.settings import EnvConfig
from orarl.errors import RunError
from orarl.models.dialogue import Dialogue
from orarl.tools.functions import Result, error_result, schemas_of
from orarl.tools.settings import ToolsConfig
from orarl.tools.toolbox import Toolbox
from orarl.types import MEDIA_MARK, Call, EnvReset, Episode, Media, MediaFile, Prompt, Turn
from orarl.workers.rollout.interface import Completion, Request, RolloutEngine

T = TypeVar("T")
Steps = Generator[Request | Future, Any, T]  # a part of an episode, which returns a T
Ended = list[tuple[int, Completion]]  # responses, each with the index of its request
ParsedCall = Call | ValueError  # An error stands for a call that could not be parsed.


def in_order(stream: Iterable[Ended]) -> list[Completion]:
    """Wait for all the responses of a stream, and return them in the order of their requests."""
    completions: dict[int, Completion] = {}
    for ended in stream:
        completions.update(ended)
    return [completions[index] for index in range(len(completions))]


@dataclass
class Trajectory:
    """An episode in progress. Its ids are only ever appended to, and never tokenised again."""

    request: Request
    max_tokens: int  # of the whole response, including observations
    scripted_turns: int = sys.maxsize  # how many turns there are, if they are given
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    media: tuple[Media, ...] = ()
    turns: list[Turn] = field(default_factory=list)
    engine_state: Any = None
    stopped: bool = False  # by a limit on turns or tokens
    # Only an episode in an environment has these.
    opening: str | None = None  # the first observation
    end: EpisodeEnd = EpisodeEnd()
    failure: str | None = None

    @property
    def is_scripted(self) -> bool:
        """Whether its turns are given, and not sampled."""
        return self.scripted_turns != sys.maxsize

    def append_generated(self, turn: Completion) -> None:
        """Append a turn of the model's, which carries loss."""
        self.ids += turn.ids
        self.log_probs += turn.log_probs
        self.mask += [1] * len(turn.ids)
        self.stopped = turn.truncated
        self.engine_state = turn.state

    def append_observation(self, ids: list[int], media: tuple[Media, ...] = ()) -> None:
        """Append tokens that the model did not write, which carry no loss."""
        self.ids += ids
        self.log_probs += [0.0] * len(ids)
        self.mask += [0] * len(ids)
        self.media += media

    def to_completion(self) -> Completion:
        """Return the whole response."""
        episode = None
        if self.request.prompt.is_multi_turn:
            episode = Episode(
                turns=tuple(self.turns) or (Turn(""),),
                stopped=self.stopped,
                opening=self.opening or "",
                reward=self.end.reward,
                failure=self.failure,
                environment=self.end.snapshot,
                started=self.failure is None or self.opening is not None,
                finished=self.end.finished,
            )
        return Completion(self.ids, self.log_probs, self.stopped, mask=self.mask, episode=episode, media=self.media)


class Episodes:
    """Plays episodes: it asks an engine for each turn, and passes the turn's calls to the tools or the environment."""

    trajectory_class = Trajectory

    def __init__(self, settings: ToolsConfig, dialogue: Dialogue, env: EnvConfig, media: MediaLimits) -> None:
        self.settings = settings
        self.dialogue = dialogue
        self.env = env
        self.media_limits = media
        self.toolbox = Toolbox(settings)
        self.env_pool = EnvPool(env)

    def play(self, requests: Sequence[Request], max_tokens: int, engine: RolloutEngine) -> Iterator[Ended]:
        """Yield the responses as they end. `max_tokens` limits each response whose request has no limit.

        A request with `response_ids` continues them, and its completion has only the new tokens.
        """
        trajectories = [self.trajectory_class(request, request.max_new_tokens or max_tokens) for request in requests]
        return self._run(trajectories, engine)

    def replay(
        self, prompts: Sequence[Prompt], scripts: Sequence[list[list[int]]], max_tokens: int
    ) -> list[Completion]:
        """Play episodes whose turns are given as token ids. The real tools and environment answer their calls."""
        trajectories = []
        for prompt, script in zip(prompts, scripts, strict=True):
            trajectories.append(self.trajectory_class(Request(prompt, ()), max_tokens, scripted_turns=len(script)))
        return in_order(self._run(trajectories, _ScriptedEngine(scripts)))

    def close(self) -> None:
        """End the processes and connections of the tools and environments."""
        self.toolbox.close()
        self.env_pool.close()

    def _run(self, trajectories: list[Trajectory], engine: RolloutEngine) -> Iterator[Ended]:
        episodes = [self._play_episode(trajectory) for trajectory in trajectories]
        yield from _Scheduler(trajectories, episodes, engine).run(self.env.concurrency)
        none_started = all(trajectory.failure is not None and trajectory.opening is None for trajectory in trajectories)
        if none_started and len(trajectories) > 1:
            raise RunError(f"{self.env.name} could start no episode: {trajectories[0].failure}.")

    def _play_episode(self, trajectory: Trajectory) -> Steps[None]:
        env_reset = trajectory.request.prompt.env_reset
        if env_reset is None:
            yield from self._play_turns(trajectory, None)
            return
        session = self.env_pool.open_session()
        seed = group_seed(trajectory.request)
        try:
            observation = yield session.reset(env_reset, seed)
            self._append_opening(trajectory, env_reset, observation)
            yield from self._play_turns(trajectory, session)
            trajectory.end = yield session.finish()
        except EnvFailure as error:
            trajectory.failure = str(error)
            if not trajectory.ids:  # A row needs at least one token.
                trajectory.append_observation([self.dialogue.files.end_of_turn])

    def _append_opening(self, trajectory: Trajectory, env_reset: EnvReset, observation: Result) -> None:
        """Complete the user's turn, in which the prompt breaks off, with the environment's first observation."""
        observation, media = self._plan_images(observation)
        trajectory.opening = _printable(observation.text)
        text = env_reset.last_token_text
        already_in_prompt = env_reset.user_text.rstrip().endswith(observation.text.strip())  # as in a recorded chat
        if not already_in_prompt:
            text += env_reset.separator + observation.text
        ids = self.dialogue.opening(text, media)
        if len(ids) >= trajectory.max_tokens:
            raise RunError(
                f"{self.env.name} opens an episode with {len(ids)} tokens, which leaves nothing of its limit of "
                f"{trajectory.max_tokens}. Raise rollout.max_new_tokens, and validation.max_new_tokens if it is set."
            )
        trajectory.append_observation(ids, media)

    def _play_turns(self, trajectory: Trajectory, session: EnvSession | None) -> Steps[None]:
        """Alternate between a turn and its calls, until a turn makes none, the game is done, or a limit is hit."""
        prompt = trajectory.request.prompt
        while True:
            turn = yield self._next_request(trajectory)
            trajectory.append_generated(turn)
            if not prompt.is_multi_turn:
                return
            text = self.dialogue.text(turn.ids)
            trajectory.turns.append(Turn(text))
            calls = self._parse_calls(text, prompt)
            if trajectory.stopped or not calls:
                return
            is_last_turn = len(trajectory.turns) == self.settings.max_turns
            # No turn is left to read a tool's result. In an environment the calls still run, as they may win the game.
            if is_last_turn and session is None:
                trajectory.stopped = True
                return

            results = yield from self._run_calls(calls, prompt, session)
            ids, media = self._record_results(trajectory, calls, results)
            if results[-1].done or len(trajectory.turns) == trajectory.scripted_turns:
                return
            if is_last_turn or len(trajectory.ids) + len(ids) >= trajectory.max_tokens:
                trajectory.stopped = True
                return
            trajectory.append_observation(ids, media)

    def _next_request(self, trajectory: Trajectory) -> Request:
        request = trajectory.request
        limit = trajectory.max_tokens - len(trajectory.ids)
        if request.prompt.is_multi_turn and self.settings.max_turn_tokens:
            limit = min(limit, self.settings.max_turn_tokens)
        seed = request.seed
        if trajectory.turns:
            seed = (*seed, len(trajectory.turns))
        return replace(
            request,
            seed=seed,
            response_ids=(*request.response_ids, *trajectory.ids),
            state=trajectory.engine_state,
            max_new_tokens=limit,
            media=trajectory.media,
        )

    def _parse_calls(self, text: str, prompt: Prompt) -> Sequence[ParsedCall]:
        """Return a turn's calls, without any that are inside its thought."""
        turn_format = self.dialogue.turns
        thought, after_thought = turn_format.thinking(turn_format.prompt).split(text)
        schemas = [*schemas_of(prompt.tools), *_action_schemas(prompt)]
        parameters = {schema["name"]: schema["parameters"] for schema in schemas}
        return self.dialogue.calls.read(text if thought is None else after_thought, parameters)

    def _run_calls(
        self, calls: Sequence[ParsedCall], prompt: Prompt, session: EnvSession | None
    ) -> Steps[list[Result]]:
        """Run a turn's calls one after another, up to the one that ends the episode."""
        actions = {schema["name"] for schema in _action_schemas(prompt)}
        results: list[Result] = []
        for call in calls:
            if session and isinstance(call, Call) and call.name in actions:
                result = yield session.step(call)
            else:
                result = yield self.toolbox.submit(call, prompt)
            results.append(result)
            if result.done:
                break
        return results

    def _record_results(
        self, trajectory: Trajectory, calls: Sequence[ParsedCall], results: list[Result]
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Store the calls and their results in the last turn. Return the ids and media that show them to the model."""
        recorded = []
        named_outputs = []
        media: tuple[Media, ...] = ()
        for call, result in zip(calls, results, strict=False):  # The calls after `done` have no result.
            result, images = self._plan_images(result)
            name = call.name if isinstance(call, Call) else None
            arguments = call.arguments if isinstance(call, Call) else None
            output = self.dialogue.cut(result.text, self.settings.max_output_tokens)
            recorded.append(Turn("", name, _printable(output), result.failed, arguments=arguments))
            named_outputs.append((self.dialogue.files.codec.escape(name or ""), output))
            media += images
        first, *others = recorded
        trajectory.turns[-1] = replace(first, text=trajectory.turns[-1].text, more=tuple(others))
        ids = self.dialogue.observation(named_outputs, media, trajectory.ids[-1])
        return ids, media

    def _plan_images(self, result: Result) -> tuple[Result, tuple[Media, ...]]:
        """Size a result's images for the model. If one cannot be read, the result becomes an error."""
        if not result.images:
            return result, ()
        vision = self.dialogue.files.vision
        if vision is None:
            raise RunError("A tool returned an image, and model.path takes none. Use a vision model, or return text.")
        files = [MediaFile("image", source) for source in result.images]
        try:
            return result, tuple(
                plan_media(file, self.media_limits, vision.factor, vision.temporal_patch) for file in files
            )
        except MediaError as error:
            return error_result(error), ()


class _Scheduler:
    """Drives the generators of a batch of episodes. An episode's index is also the id of its requests."""

    def __init__(self, trajectories: list[Trajectory], episodes: list[Steps[None]], engine: RolloutEngine) -> None:
        self.trajectories = trajectories
        self.episodes = episodes
        self.engine = engine
        self.waiting_for_env = deque(index for index in range(len(episodes)) if self._needs_env(index))
        self.pending_calls: dict[Future, int] = {}  # each with the index of the episode that waits for it
        self.ended: Ended = []

    def run(self, max_envs: int) -> Iterator[Ended]:
        """Yield the responses as they end. At most `max_envs` episodes hold an environment at a time."""
        starting = [self.waiting_for_env.popleft() for _ in range(min(max_envs, len(self.waiting_for_env)))]
        starting += [index for index in range(len(self.episodes)) if not self._needs_env(index)]
        for index in starting:
            self._resume(index)
        while True:
            turns = self.engine.collect(expect_more=bool(self.pending_calls))
            if turns is None:
                return
            for index, turn in turns:
                self._resume(index, turn)
            self._poll_calls()
            if self.ended:
                yield self.ended
                self.ended = []

    def _poll_calls(self) -> None:
        """Wait for a call for as long as the engine can spare, and resume the episodes whose calls have ended."""
        if not self.pending_calls:
            return
        timeout_s = self.engine.poll_timeout_s
        if timeout_s != 0:
            wait(self.pending_calls, timeout_s, FIRST_COMPLETED)
        done = [future for future in self.pending_calls if future.done()]
        for future in done:
            index = self.pending_calls.pop(future)
            error = future.exception()
            if error is None:
                self._resume(index, future.result())
            else:
                self._resume(index, error=error)

    def _resume(self, index: int, result: Any = None, error: BaseException | None = None) -> None:
        """Give an episode what it waited for, and run it until it waits again or ends."""
        episode = self.episodes[index]
        try:
            awaited = episode.send(result) if error is None else episode.throw(error)
        except StopIteration:
            self.ended.append((index, self.trajectories[index].to_completion()))
            if self.waiting_for_env and self._needs_env(index):
                self._resume(self.waiting_for_env.popleft())
            return
        if isinstance(awaited, Request):
            self.engine.submit(index, awaited)
        else:
            self.pending_calls[awaited] = index

    def _needs_env(self, index: int) -> bool:
        return self.trajectories[index].request.prompt.env_reset is not None


class _ScriptedEngine:
    """A `RolloutEngine` that answers each request with the next turn of that episode's script."""

    def __init__(self, scripts: Sequence[list[list[int]]]) -> None:
        self.scripts = [iter(script) for script in scripts]
        self.waiting: list[int] = []

    @property
    def poll_timeout_s(self) -> float | None:
        return 0 if self.waiting else None

    def submit(self, request_id: int, request: Request) -> None:
        self.waiting.append(request_id)

    def collect(self, expect_more: bool) -> Ended | None:
        if not self.waiting and not expect_more:
            return None
        turns = []
        for request_id in self.waiting:
            ids = next(self.scripts[request_id])
            turns.append((request_id, Completion(ids, log_probs=[0.0] * len(ids))))
        self.waiting = []
        return turns


def group_seed(request: Request) -> int:
    """Return an environment's seed, which all samples of a group share so that their rewards can be compared."""
    env_reset = request.prompt.env_reset
    if env_reset is not None and env_reset.seed is not None:
        return env_reset.seed
    group = request.seed[:3]  # A request's seed is (trainer.seed, step, draw, sample).
    state = np.random.SeedSequence(group).generate_state(1)[0]
    return int(state >> 1)  # It then fits a signed 32-bit integer.


def _action_schemas(prompt: Prompt) -> tuple[dict[str, Any], ...]:
    return prompt.env_reset.schemas if prompt.env_reset else ()


def _printable(text: str) -> str:
    return text.replace(MEDIA_MARK, "<image>")
