"""Tiny real models, a tokenizer for them, and synthetic batches."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two", "three", "say", "the", "word", "now", "é"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} <eot> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% if enable_thinking %}now {% endif %}{% endif %}"
)
VOCABULARY = ["<s>", "</s>", "<eot>", "<unk>", "user", "assistant", "system", *WORDS]
BOS, EOS, EOT = 0, 1, 2


def make_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece(cleanup=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<eot>"],
        chat_template=template,
    )


def require(kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {kind}")


def make_model(kind="llama", seed=0, **changes):
    require(kind)
    settings = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": [EOS, EOT],
        "pad_token_id": None,
    }
    if kind not in ("gpt2", "gpt_neox", "bloom", "mamba"):
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | changes), dtype=torch.float32)
    return with_slow_decay(model)


def with_slow_decay(model):
    """A recurrent state that is forgotten within a few tokens would hide its being dropped."""
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.data.uniform_(-5, -2)
    return model


def make_policy(model, backend="cpu", **options):
    from orarl.models import find_family
    from orarl.workers import backends
    from orarl.workers.model import building

    kinds = {"reference": backends.Backend, "cpu": backends.CpuBackend, "cuda": backends.CudaBackend}
    own = kinds[backend]() if isinstance(backend, str) else backend
    return building.make_policy(model, find_family(model.config), own, **options)


def save_model(folder, kind="llama", template=TEMPLATE, dtype=torch.float32, **changes):
    make_model(kind, **changes).to(dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def rows(count=12):
    """Prompts of uneven length; a random model's words overlap with the answers now and then."""
    generator = np.random.default_rng(count)
    return [
        {
            "prompt": " ".join(generator.choice(WORDS, 3 + 5 * (index % 4))),
            "answer": " ".join(generator.choice(WORDS[:9], 3, replace=False)),
            "task": "extractive_qa",
        }
        for index in range(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def reward_batch(*groups, oracle=None, width=5, **columns):
    """Rows of uneven length with these rewards; with `oracle`, each group gets one after all policy rows."""
    from verl import DataProto

    uids = [f"g{number}" for number, group in enumerate(groups) for _ in group]
    rewards, policy_rows = [reward for group in groups for reward in group], len(uids)
    if oracle is not None:
        uids, rewards = uids + [f"g{number}" for number in range(len(groups))], rewards + [oracle] * len(groups)
    lengths = 1 + torch.arange(len(uids)) % width
    mask = (torch.arange(width) < lengths[:, None]).long()
    tokens = torch.zeros(mask.shape).scatter(1, lengths[:, None] - 1, torch.tensor(rewards).float()[:, None])
    non_tensors = {"uid": np.array(uids, dtype=object), "row": np.arange(len(uids))}
    if oracle is not None:
        non_tensors["is_oracle_row"] = np.arange(len(uids)) >= policy_rows
    tensors = {"token_level_rewards": tokens, "response_mask": mask, "attention_mask": mask.clone()}
    return DataProto.from_single_dict(tensors | non_tensors | columns, meta_info={"note": "kept"})


def advantage_batch(*groups, oracle=None, **columns):
    data = reward_batch(*groups, oracle=oracle, **columns)
    values = data.batch.pop("token_level_rewards").sum(1, keepdim=True)
    data.batch["advantages"] = values.where(data.batch["response_mask"].bool(), 0)
    return data


def advantages(data):
    return data.batch["advantages"][:, 0].tolist()
