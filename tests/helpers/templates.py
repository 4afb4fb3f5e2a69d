"""Models with the real chat templates that the trl package ships, and a tokenizer that can spell anything."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.records.row_by_row import make_record
from orarl.trainer.dataset.oracles import OracleWriter
from orarl.trainer.run.settings import load_config
from orarl.workers.rewards.functions import task_reward
from orarl.workers.rollout.episodes import Episodes
from tests.helpers import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROL_TOKEN = r"<\|\"\|>|<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK)\]|</assistant>"
# The tokens with which these models' makers end a response.
EOS_TOKENS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|eot|>",
    "<|END_OF_TURN_TOKEN|>",
    "<end_of_utterance>",
    "<|content_model_end_sampling|>",
    "</assistant>",
)
THINKING_ON = "+data.chat_template_kwargs.enable_thinking=true"
THINKING_OFF = "+data.chat_template_kwargs.enable_thinking=false"


def user(content, **other_keys):
    """Return a user's message."""
    return {"role": "user", "content": content, **other_keys}


def assistant(content, **other_keys):
    """Return an assistant's message."""
    return {"role": "assistant", "content": content, **other_keys}


def make_tokenizer(template):
    """Return a tokenizer with one token for each byte, and one for each control token that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=sorted(set(re.findall(CONTROL_TOKEN, template))),
        chat_template=template,
    )


def save_files(folder, name, weights=False):
    """Save a model with trl's template `name` in `folder`, and return the folder."""
    path = FOLDER / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(f"This version of trl has no template {name}")
    tokenizer = make_tokenizer(path.read_text())
    tokenizer.save_pretrained(folder)

    candidates = ["</s>", *EOS_TOKENS]
    if name.startswith("phi"):  # In gpt-oss, the same token ends only a thought.
        candidates.append("<|end|>")
    vocabulary = tokenizer.get_vocab()
    eos_ids = [vocabulary[token] for token in candidates if token in vocabulary]
    special_ids = {"eos_token_id": eos_ids, "bos_token_id": tokenizer.bos_token_id}
    if weights:
        tiny.make_model(vocab_size=len(tokenizer), **special_ids).save_pretrained(folder)
    else:
        AutoConfig.for_model("llama", vocab_size=len(tokenizer), **special_ids).save_pretrained(folder)
        GenerationConfig(**special_ids).save_pretrained(folder)
    return folder


class Writer:
    """Writes a row's prompt and oracle as a run on the model in `folder` would."""

    def __init__(self, folder, *overrides):
        config = load_config([f"model.path={folder}", *overrides])
        self.config = config
        self.files = ModelFiles(str(folder), config.model)
        self.prompts = PromptBuilder(self.files, config.data, config.tools.functions)
        episodes = Episodes(config.tools, self.prompts.dialogue, config.env, config.media)
        self.oracles = OracleWriter(self.prompts, episodes, None)

    def example(self, row, task="extractive_qa"):
        """Return the row's record with its prompt."""
        record = make_record("row 1", row, task, custom_reward=False, media_root=Path())
        return self.prompts.examples([record], self.config.media)[0]

    def text(self, ids):
        """Decode ids, the special tokens included."""
        return self.files.tokenizer.decode(ids)

    def __call__(self, row, task="extractive_qa"):
        """Return the row's prompt and its oracle as text. If there is no oracle, the reason takes its place."""
        example = self.example(row, task)
        (oracle,) = self.oracles.write([example])
        if hasattr(oracle, "ids"):
            oracle = self.text(oracle.ids)
        return self.text(example.prompt.ids), oracle

    def prompt(self, row, task="extractive_qa"):
        """Return the row's prompt as text."""
        return self.text(self.example(row, task).prompt.ids)

    def oracle(self, row, task="extractive_qa"):
        """Return the row's oracle as text, or the reason why it has none."""
        _, oracle = self(row, task)
        return oracle

    def score(self, row, response, task="extractive_qa"):
        """Return the task's reward for a response that the model has sampled."""
        ids = self.files.tokenizer.encode(response, add_special_tokens=False)
        (decoded,) = self.files.decode([ids])
        return task_reward(decoded, self.example(row, task).record, None, False)["overall"]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """Give a function from a template's name and overrides to a `Writer`, which the module's tests share."""
    root = tmp_path_factory.mktemp("templates")

    @cache
    def get_writer(name, *overrides):
        folder = root / name
        if not folder.exists():
            save_files(folder, name)
        return Writer(folder, *overrides)

    return get_writer
