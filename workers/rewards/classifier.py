"""A sequence-classification model as a reward. Its spec in `reward.function` is `model:NAME` or `model:NAME#CLASS`."""

from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.hub import locate
from orarl.types import Messages, message_text

PREFIX = "model:"
MAX_BATCH_TOKENS = 8192
UNLIMITED_POSITIONS = 2**20


def is_classifier(spec: str) -> bool:
    """Tell whether an entry of `reward.function` names a model."""
    return spec.startswith(PREFIX)


def absolute(spec: str) -> str:
    """Return an entry of `reward.function`, with a model's folder made absolute."""
    if not is_classifier(spec):
        return spec
    name, class_name = _parse_spec(spec)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return spec
    suffix = f"#{class_name}" if class_name else ""
    return f"{PREFIX}{folder.absolute()}{suffix}"


def folder_of(spec: str) -> str:
    """Return the local folder of a reward model, after downloading it if need be."""
    name, _ = _parse_spec(spec)
    return locate(name, "reward.function")


def _parse_spec(spec: str) -> tuple[str, str]:
    """Return the model's name, and the class to reward, which may be empty."""
    name, _, class_name = spec.removeprefix(PREFIX).partition("#")
    return name, class_name


class Classifier:
    """A reward in TRL's convention. A model with one output gives that, and any other one class's probability."""

    def __init__(self, spec: str, device: str) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.setting = f"reward.function={spec}"
        self.folder = folder_of(spec)
        self.device = device
        model_name, class_name = _parse_spec(spec)
        self.name = Path(model_name).name
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False, truncation_side="left")
        except (OSError, ValueError) as error:
            raise InputError(f"{self.setting} cannot be loaded: {brief(str(error), 200)}") from error
        if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            raise InputError(f"{self.setting} is {config.architectures}. Name a model for sequence classification.")

        classes = {name: index for index, name in config.id2label.items()}
        if (class_name or len(classes) > 1) and class_name not in classes:
            raise InputError(
                f"{self.setting} has the classes {', '.join(classes)}. Name the one to reward, as in "
                f"{PREFIX}{model_name}#{list(classes)[-1]}."
            )
        self.class_index = classes[class_name] if len(classes) > 1 else None
        self.is_multi_label = config.problem_type == "multi_label_classification"
        # A decoder finds each row's last token by the padding id in its config, so the two must agree.
        pad_id = self.tokenizer.pad_token_id
        self.can_pad = pad_id is not None and pad_id == config.pad_token_id
        self.model = self._load_model()
        self.max_tokens = min(self.tokenizer.model_max_length, _usable_positions(self.model))

    def __call__(self, prompts: list[str | Messages], completions: list[str | Messages]) -> list[float]:
        """Return a score for each pair of a prompt and a completion."""
        rows = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        longest = max(len(row["input_ids"]) for row in rows)
        batch_size = max(1, MAX_BATCH_TOKENS // longest) if self.can_pad else 1
        scores = []
        for start in range(0, len(rows), batch_size):
            scores += self._score_batch(rows[start : start + batch_size])
        return scores

    def _score_batch(self, rows: list[Any]) -> list[float]:
        import torch

        batch = self.tokenizer.pad(rows, padding=self.can_pad, padding_side="right", return_tensors="pt")
        with torch.no_grad():
            logits = self.model(**batch.to(self.device)).logits.float()  # [B, classes]
        if self.class_index is None:
            return logits[:, 0].tolist()
        probabilities = logits.sigmoid() if self.is_multi_label else logits.softmax(1)
        return probabilities[:, self.class_index].tolist()

    def _encode(self, prompt: str | Messages, completion: str | Messages) -> Any:
        """Tokenise in the model's chat template, or else as a pair of texts. What is too long loses its start."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        messages = [{"role": message["role"], "content": message_text(message)} for message in prompt]
        if isinstance(completion, str):
            response = completion
        else:
            assistant_turns = [message for message in completion if message["role"] == "assistant"]
            response = message_text(assistant_turns[-1])

        if not self.tokenizer.chat_template:
            prompt_text = "\n".join(message["content"] for message in messages)
            return self.tokenizer(prompt_text, response, truncation=True, max_length=self.max_tokens)
        messages.append({"role": "assistant", "content": response})
        text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        return self.tokenizer(text, add_special_tokens=False, truncation=True, max_length=self.max_tokens)

    def _load_model(self) -> Any:
        """Load the model, and refuse it if its files lack a weight, which transformers would fill at random."""
        import torch
        from transformers import AutoModelForSequenceClassification

        dtype = torch.float32 if self.device == "cpu" else "auto"
        try:
            model, loading_info = AutoModelForSequenceClassification.from_pretrained(
                self.folder, dtype=dtype, trust_remote_code=False, use_kernels=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.setting} cannot be loaded: {brief(str(error), 200)}") from error
        missing = sorted(loading_info["missing_keys"])
        if missing:
            unused = sorted(loading_info["unexpected_keys"])
            instead = f" Its files have {', '.join(unused[:3])} instead." if unused else ""
            raise InputError(
                f"{self.setting} has no weights for {', '.join(missing[:3])}, so its scores would be random.{instead} "
                "Save it under the names that transformers expects, or load it in a reward function of your own."
            )
        return model.to(self.device).eval()


def _usable_positions(model: Any) -> int:
    """Count the tokens that fit. RoBERTa and its relatives number their positions from after the padding index."""
    embeddings = getattr(model.base_model, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    reserved = 0 if padding_index is None else padding_index + 1
    return getattr(model.config, "max_position_embeddings", UNLIMITED_POSITIONS) - reserved
