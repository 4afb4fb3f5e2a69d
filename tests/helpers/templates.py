"""Models with the real chat templates that the trl package ships, and a tokenizer that can spell anything."""

import importlib.util
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from orarl.config.loading import load_config
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.records.parsing import make_record
from orarl.trainer.dataset.oracles import OracleWriter
from orarl.workers.rollout.episodes import Episodes
from tests.helpers import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CONTROLS = r"<\|\"\|>|<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK)\]|</assistant>"
# With which these models' makers end a reply.
ENDS = (
    *(
        "<|im_end|>",
        "<|eot_id|>",
        "<|return|>",
        "<|call|>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
        "<|eot|>",
    ),
    *("<|END_OF_TURN_TOKEN|>", "<end_of_utterance>", "<|content_model_end_sampling|>", "</assistant>"),
)


def save_files(folder, name, weights=False):
    path = FOLDER / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(f"This version of trl has no template {name}")
    template = path.read_text()
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    controls = sorted(set(re.findall(CONTROLS, template)))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", extra_special_tokens=controls, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    ends = [end for end in ("</s>", *ENDS, *["<|end|>"] * name.startswith("phi")) if end in (*controls, "</s>")]
    ids = {"eos_token_id": tokenizer.convert_tokens_to_ids(ends), "bos_token_id": tokenizer.bos_token_id}
    if weights:
        tiny.make_model(vocab_size=len(tokenizer), **ids).save_pretrained(folder)
    else:
        AutoConfig.for_model("llama", vocab_size=len(tokenizer), **ids).save_pretrained(folder)
        GenerationConfig(**ids).save_pretrained(folder)
    return folder


class Writer:
    """A record as a run would train on it."""

    def __init__(self, folder, *overrides):
        self.config = config = load_config([f"model.path={folder}", *overrides])
        self.files = ModelFiles(str(folder), config.model)
        self.prompts = PromptBuilder(self.files, config.data, config.tools.functions)
        self.oracles = OracleWriter(
            self.prompts, Episodes(config.tools, self.prompts.dialogue, config.env, config.media), None
        )

    def example(self, row, task="extractive_qa"):
        return self.prompts.examples([make_record("row 1", row, task, False, Path())], self.config.media)[0]

    def text(self, ids):
        return self.files.tokenizer.decode(ids)

    def __call__(self, row, task="extractive_qa"):
        """Its prompt and its oracle, as text."""
        example = self.example(row, task)
        (oracle,) = self.oracles([example])
        return self.text(example.prompt.ids), self.text(oracle.ids) if hasattr(oracle, "ids") else oracle

    def score(self, row, reply, task="extractive_qa"):
        from orarl.workers.rewards.functions import task_reward

        ids = self.files.tokenizer.encode(reply, add_special_tokens=False)
        return task_reward(self.files.decode([ids])[0], self.example(row, task).record, None, False)["overall"]
