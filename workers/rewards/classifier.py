"""A sequence-classification model as a reward. It is named `model:NAME`, or `model:NAME#CLASS`."""

from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.hub import locate
from orarl.types import Messages, message_text

PREFIX = "model:"
BATCH_TOKENS = 8192


def is_classifier(reference: str) -> bool:
    return reference.startswith(PREFIX)


def _parts(reference: str) -> tuple[str, str]:
    name, _, label = reference.removeprefix(PREFIX).partition("#")
    return name, label


def absolute(reference: str) -> str:
    """The same reference, usable from any working directory."""
    name, label = _parts(reference)
    if not is_classifier(reference) or not (folder := Path(name).expanduser()).is_dir():
        return reference
    return f"{PREFIX}{folder.absolute()}" + f"#{label}" * bool(label)


def folder_of(reference: str) -> str:
    return locate(_parts(reference)[0], "reward.function")


def _usable_positions(model: Any) -> int:
    """Count the tokens that fit. RoBERTa and its relatives number their positions from after the padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    reserved = 0 if padding_index is None else padding_index + 1
    return getattr(model.config, "max_position_embeddings", 2**20) - reserved


class Classifier:
    """Called as TRL calls a reward. A model with one output gives that; any other gives its class's probability."""

    def __init__(self, reference: str, device: str) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.key, self.folder, self.device = f"reward.function={reference}", folder_of(reference), device
        self.__name__ = Path(_parts(reference)[0]).name
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False, truncation_side="left")
        except (OSError, ValueError) as error:
            raise InputError(f"{self.key} cannot be loaded: {brief(str(error), 200)}") from error
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            raise InputError(f"{self.key} is {config.architectures}. Name a model for sequence classification.")
        classes, label = {name: index for index, name in config.id2label.items()}, _parts(reference)[1]
        if (label or len(classes) > 1) and label not in classes:
            raise InputError(
                f"{self.key} has the classes {', '.join(classes)}. Name the one to reward, as in "
                f"{PREFIX}{_parts(reference)[0]}#{[*classes][-1]}."
            )
        self.rewarded = classes[label] if len(classes) > 1 else None
        self.independent = config.problem_type == "multi_label_classification"
        self.pads = self.tokenizer.pad_token_id is not None and self.tokenizer.pad_token_id == config.pad_token_id
        self.model = self._load_model()
        self.positions = min(self.tokenizer.model_max_length, _usable_positions(self.model))

    def _load_model(self) -> Any:
        """Load the model, and refuse it if its files lack a weight, which transformers would fill at random."""
        import torch
        from transformers import AutoModelForSequenceClassification

        dtype = torch.float32 if self.device == "cpu" else "auto"
        try:
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                self.folder, dtype=dtype, trust_remote_code=False, use_kernels=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.key} cannot be loaded: {brief(str(error), 200)}") from error
        if missing := sorted(loading["missing_keys"]):
            unused = sorted(loading["unexpected_keys"])
            instead = f" Its files have {', '.join(unused[:3])} instead." if unused else ""
            raise InputError(
                f"{self.key} has no weights for {', '.join(missing[:3])}, so its scores would be random.{instead} "
                "Save it under the names that transformers expects, or load it in a reward function of your own."
            )
        return model.to(self.device).eval()

    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float]:
        import torch

        rows = list(map(self._encoded, prompts, completions))
        size = max(1, BATCH_TOKENS // max(len(row["input_ids"]) for row in rows)) if self.pads else 1
        scores: list[float] = []
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            batch = self.tokenizer.pad(part, padding=self.pads, padding_side="right", return_tensors="pt")
            with torch.no_grad():
                logits = self.model(**batch.to(self.device)).logits.float()
            shares = logits.sigmoid() if self.independent else logits.softmax(1)
            scores += (logits[:, 0] if self.rewarded is None else shares[:, self.rewarded]).tolist()
        return scores

    def _encoded(self, prompt: str | Messages, completion: str | Messages) -> Any:
        """In its chat template, or else as a pair of texts. What is too long loses its start."""
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [{"role": turn["role"], "content": message_text(turn)} for turn in asked]
        if isinstance(completion, str):
            reply = completion
        else:
            reply = message_text(next(turn for turn in reversed(completion) if turn["role"] == "assistant"))
        cut = {"truncation": True, "max_length": self.positions}
        if not self.tokenizer.chat_template:
            return self.tokenizer("\n".join(turn["content"] for turn in turns), reply, **cut)
        text = self.tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}], tokenize=False)
        return self.tokenizer(text, add_special_tokens=False, **cut)
