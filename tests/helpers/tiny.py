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
BOS = VOCABULARY.index("<s>")
EOS = VOCABULARY.index("</s>")
EOT = VOCABULARY.index("<eot>")


def make_tokenizer(template=TEMPLATE):
    """Return a tokenizer with one token for each word of `VOCABULARY`."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece(cleanup=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<eot>"],
        chat_template=template,
    )


def require(kind):
    """Skip the test if the installed transformers lacks this model type."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {kind}")


def make_model(kind="llama", seed=0, **changes):
    """Return a float32 model of this type with random weights. `changes` override its config."""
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
    config = AutoConfig.for_model(kind, **settings | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return with_slow_decay(model)


def with_slow_decay(model):
    """Make the recurrent states last. A test would miss a dropped state that is forgotten within a few tokens."""
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.data.uniform_(-5, -2)
    return model


def make_policy(model, backend="cpu", **options):
    """Wrap a model for training. `backend` is a name or an instance."""
    from orarl.models import find_family
    from orarl.workers import backends
    from orarl.workers.model import building

    backend_classes = {"reference": backends.Backend, "cpu": backends.CpuBackend, "cuda": backends.CudaBackend}
    if isinstance(backend, str):
        backend = backend_classes[backend]()
    return building.make_policy(model, find_family(model.config), backend, **options)


def save_model(folder, kind="llama", template=TEMPLATE, dtype=torch.float32, **changes):
    """Save a tiny model and its tokenizer in `folder`, and return the folder."""
    make_model(kind, **changes).to(dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def rows(count=12):
    """Return rows with prompts of uneven length. A random model's words overlap with the answers now and then."""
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
    """Write rows as JSON Lines, and return the path."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def reward_batch(*groups, oracle=None, width=5, **columns):
    """Return a batch whose groups have these rewards, in rows of uneven length.

    With `oracle`, each group also gets an oracle row with that reward, after all sampled rows.
    """
    from verl import DataProto

    uids = []
    rewards = []
    for index, group in enumerate(groups):
        uids += [f"g{index}"] * len(group)
        rewards.extend(group)
    sampled_rows = len(uids)
    if oracle is not None:
        uids += [f"g{index}" for index in range(len(groups))]
        rewards += [oracle] * len(groups)

    lengths = 1 + torch.arange(len(uids)) % width
    mask = (torch.arange(width) < lengths[:, None]).long()
    last_tokens = lengths[:, None] - 1
    token_rewards = torch.zeros(mask.shape).scatter(1, last_tokens, torch.tensor(rewards).float()[:, None])
    tensors = {"token_level_rewards": token_rewards, "response_mask": mask, "attention_mask": mask.clone()}
    non_tensors = {"uid": np.array(uids, dtype=object), "row": np.arange(len(uids))}
    if oracle is not None:
        non_tensors["is_oracle_row"] = np.arange(len(uids)) >= sampled_rows
    return DataProto.from_single_dict(tensors | non_tensors | columns, meta_info={"note": "kept"})


def advantage_batch(*groups, oracle=None, **columns):
    """Return a `reward_batch` in which the given numbers are the advantages."""
    data = reward_batch(*groups, oracle=oracle, **columns)
    values = data.batch.pop("token_level_rewards").sum(1, keepdim=True)
    data.batch["advantages"] = values.where(data.batch["response_mask"].bool(), 0)
    return data


def advantages(data):
    """Return each row's advantage."""
    return data.batch["advantages"][:, 0].tolist()
