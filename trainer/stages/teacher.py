"""Have a teacher score the sampled tokens: another model, or the reference with the label in its prompt."""

from __future__ import annotations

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
        settings, examples = self.config.teacher, context.source.examples
        if not self.enabled():
            return
        self.models = [TEACHER if settings.path else REFERENCE]
        self.prompts = {example: example.prompt for example in examples} if settings.path else self._hinted()
        teacher = self._checked_teacher(settings.path) if settings.path else context.files
        example, prompt = max(self.prompts.items(), key=lambda pair: pair[1].length)
        if prompt.length + context.source.max_new_tokens > teacher.context:
            raise InputError(
                f"{example.record.where}: the teacher's prompt of {prompt.length} tokens and a reply exceed its "
                f"{teacher.context} positions. Lower data.max_prompt_tokens or rollout.max_new_tokens."
            )

    def enabled(self) -> bool:
        return self.config.teacher.weight > 0

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        examples, mask = data.non_tensor_batch["example"], sampled_tokens(data)
        mask &= torch.tensor([example in self.prompts for example in examples])[:, None]
        log_probs = torch.zeros(mask.shape)
        if len(rows := np.flatnonzero(mask.any(1))):
            shown = with_rows(take(data, rows), prompt=[self.prompts[example] for example in examples[rows]])
            log_probs[rows] = self.context.log_probs_of(self.models[0], shown)
        return with_columns(data, teacher_log_probs=log_probs, teacher_mask=mask.long()), {}

    def _hinted(self) -> dict[Example, Prompt]:
        """Of the examples that have a label."""
        context, hint = self.context, self.config.teacher.hint
        labels = {e: label for e in context.source.examples if (label := context.writer.label(e.record))}
        if not labels:
            raise InputError("No record has a label with which the model could teach itself. Set teacher.path.")
        try:
            template = compile_template(hint)
            hints = [template.render(label=unescaped(label)) for label in labels.values()]
        except jinja2.TemplateError as error:
            raise InputError(f"teacher.hint={brief(hint)} is not Jinja text over {{{{ label }}}}: {error}") from error
        if all(text == template.render(label="") for text in hints):
            raise InputError(f"teacher.hint={brief(hint)} does not show the label. Put {{{{ label }}}} in it.")
        records = [self._with_hint(example.record, text) for example, text in zip(labels, hints, strict=True)]
        return dict(zip(labels, context.writer.prompts.build(records, self.config.media), strict=True))

    def _with_hint(self, record: Record, hint: str) -> Record:
        """The hint follows the last user turn, and so also the task's instruction."""
        if self.config.data.preformatted:
            raise InputError("A hint has no place in a prompt under data.preformatted. Unset it, or set teacher.path.")
        messages = self.context.writer.prompts.messages(record)
        next(message for message in reversed(messages) if message["role"] == "user")["content"] += f"\n\n{hint}"
        return replace(record, problem=[m | {"content": unescaped(m["content"])} for m in messages], complete=True)

    def _checked_teacher(self, path: str) -> ModelFiles:
        """It is given the student's ids, so they must mean the same to it."""
        folder = locate(path, "teacher.path", weights=not self.config.trainer.dry_run)
        student, teacher = self.context.files, ModelFiles(folder, self.config.model.plain(path), "teacher.path")
        if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise InputError(f"teacher.path={path} has other token ids than model.path. Use a model of its family.")
        if teacher.end_of_turn != student.end_of_turn:
            endings = student.tokenizer.convert_ids_to_tokens([teacher.end_of_turn, student.end_of_turn])
            raise InputError(
                f"teacher.path={path} ends a reply with {endings[0]}, and model.path with {endings[1]}, so it would "
                "teach the model never to stop. Use two chat models or two base models."
            )
        for media in {item for prompt in self.prompts.values() for item in prompt.media}:
            if not teacher.vision or teacher.vision.expand(media) != student.vision.expand(media):
                raise InputError(f"teacher.path={path} does not read media as model.path does. Use one of its family.")
        return teacher
