"""Have a teacher score the sampled tokens: another model, or the reference with the label in its prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jinja2
import numpy as np
import torch

from orarl.batch import Metrics, sampled_tokens, take, with_columns, with_rows
from orarl.errors import InputError, brief
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.models.text import unescaped
from orarl.prompts.format_prompt import compile_template
from orarl.trainer.stage import REFERENCE, TEACHER, Context, Stage
from orarl.types import Example, Prompt, Record

if TYPE_CHECKING:
    from verl import DataProto


class Teacher(Stage):
    """Adds `teacher_log_probs`, and `teacher_mask` on the tokens that they teach."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.enabled():
            return
        self.path = self.config.teacher.path
        self.models = [TEACHER if self.path else REFERENCE]
        self.teacher_files = self._load_teacher_files(self.path) if self.path else context.files
        self.prompts = self._teacher_prompts(context.loader.examples)
        if not any(self.prompts.values()):
            raise InputError("No record has a label with which the model could teach itself. Set teacher.path.")

    def enabled(self) -> bool:
        return self.config.teacher.weight > 0

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        examples = data.non_tensor_batch["example"]
        from_users_loop = self._teacher_prompts([e for e in dict.fromkeys(examples) if e not in self.prompts])
        prompts = [self.prompts.get(example) or from_users_loop.get(example) for example in examples]
        has_prompt = torch.tensor([prompt is not None for prompt in prompts])
        mask = sampled_tokens(data) & has_prompt[:, None]
        rows = np.flatnonzero(mask.any(1))
        log_probs = torch.zeros(mask.shape)
        if len(rows):
            shown = with_rows(take(data, rows), prompt=[prompts[row] for row in rows])
            log_probs[rows] = self.context.log_probs_of(self.models[0], shown)
        return with_columns(data, teacher_log_probs=log_probs, teacher_mask=mask.long()), {}

    def _teacher_prompts(self, examples: Sequence[Example]) -> dict[Example, Prompt | None]:
        """Return what the teacher is shown of each example. It is None where the hint needs a label that is missing."""
        prompts = {example: example.prompt for example in examples} if self.path else self._hinted_prompts(examples)
        positions = self.teacher_files.context
        for example, prompt in prompts.items():
            if prompt.length + self.context.loader.max_new_tokens > positions:
                raise InputError(
                    f"{example.record.where}: the teacher's prompt of {prompt.length} tokens and a response exceed its "
                    f"{positions} positions. Lower data.max_prompt_tokens or rollout.max_new_tokens."
                )
        if self.path:
            self._check_media(list(prompts.values()))
        return {example: prompts.get(example) for example in examples}

    def _hinted_prompts(self, examples: Sequence[Example]) -> dict[Example, Prompt]:
        writer = self.context.oracle_writer
        labels = {example: writer.label(example.record) for example in examples}
        labelled = {example: unescaped(label) for example, label in labels.items() if label}
        if not labelled:
            return {}
        hints = self._render_hints(list(labelled.values()))
        records = [self._with_hint(example.record, hint) for example, hint in zip(labelled, hints, strict=True)]
        return dict(zip(labelled, writer.prompts.build(records, self.config.media), strict=True))

    def _render_hints(self, labels: Sequence[str]) -> list[str]:
        source = self.config.teacher.hint
        try:
            template = compile_template(source)
            hints = [template.render(label=label) for label in labels]
        except jinja2.TemplateError as error:
            raise InputError(f"teacher.hint={brief(source)} is not Jinja text over {{{{ label }}}}: {error}") from error
        if set(hints) == {template.render(label="")}:
            raise InputError(f"teacher.hint={brief(source)} does not show the label. Put {{{{ label }}}} in it.")
        return hints

    def _with_hint(self, record: Record, hint: str) -> Record:
        """Append the hint to the last user turn, and so also after the task's instruction."""
        if self.config.data.preformatted:
            raise InputError("A hint has no place in a prompt under data.preformatted. Unset it, or set teacher.path.")
        messages = self.context.oracle_writer.prompts.messages(record)
        last_user_turn = next(message for message in reversed(messages) if message["role"] == "user")
        last_user_turn["content"] += f"\n\n{hint}"
        problem = [message | {"content": unescaped(message["content"])} for message in messages]
        return replace(record, problem=problem, is_whole_prompt=True)

    def _load_teacher_files(self, path: str) -> ModelFiles:
        """The teacher is given the student's token ids, so check that they mean the same to it."""
        folder = locate(path, "teacher.path", weights=not self.config.trainer.dry_run)
        teacher = ModelFiles(folder, self.config.model.for_frozen_model(path), "teacher.path")
        student = self.context.files
        if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise InputError(f"teacher.path={path} has other token ids than model.path. Use a model of its family.")
        if teacher.end_of_turn != student.end_of_turn:
            endings = student.tokenizer.convert_ids_to_tokens([teacher.end_of_turn, student.end_of_turn])
            raise InputError(
                f"teacher.path={path} ends a response with {endings[0]}, and model.path with {endings[1]}, so it would "
                "teach the model never to stop. Use two chat models or two base models."
            )
        return teacher

    def _check_media(self, prompts: Sequence[Prompt]) -> None:
        teacher_vision = self.teacher_files.vision
        for media in {media for prompt in prompts for media in prompt.media}:
            if not teacher_vision or teacher_vision.expand(media) != self.context.files.vision.expand(media):
                raise InputError(
                    f"teacher.path={self.path} does not read media as model.path does. Use one of its family."
                )
