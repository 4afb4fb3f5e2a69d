"""Train each text and vision architecture of the installed transformers for one step, tiny, and check its export.

PYTHONPATH=. python scripts/sweeps/architectures.py [MODEL_TYPE ...]
"""

import logging
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from pebble import ProcessPool
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from orarl.config.schema import Config
from orarl.errors import InputError, brief
from orarl.trainer import trainer
from orarl.trainer.run.settings import load_config
from orarl.workers.weights import storage
from orarl.workers.weights.loading import load_model
from tests.helpers import templates, tiny, tiny_vision

MAX_TINY_PARAMETERS = 30_000_000
INITIALIZER_RANGE = 0.15  # it is large enough for a fault to show in the logits
MAX_LOG_PROB_GAP = 5e-3
TIMEOUT_S = 120

# Architectures spell the same size in many ways. Each of these keys of a config gets the number that it stands under.
KEYS_BY_TINY_SIZE = {
    32: "hidden_size d_model n_embd n_embed dim embed_dim embedding_size emb_dim "
    "word_embed_proj_dim out_hidden_size lru_width",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim moe_intermediate_size ffn_hidden_size dff "
    "shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size mlp_dim",
    16: "kv_lora_rank q_lora_rank",
    8: "head_dim v_head_dim global_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state "
    "hidden_size_per_layer_input mamba_d_head mamba_n_heads mamba_chunk_size ssm_state_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
    "linear_num_key_heads linear_num_value_heads num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers encoder_layers",
    2: "num_experts_per_tok depth moe_k moe_topk attn_layer_period n_shared_experts",
    1: "n_group topk_group attn_layer_offset n_groups",
    0: "num_kv_shared_layers",
    300: "vocab_size vocab_size_per_layer_input",
}
TINY_SIZES: dict[str, int] = {}
for size, keys in KEYS_BY_TINY_SIZE.items():
    TINY_SIZES |= dict.fromkeys(keys.split(), size)

# These set what an architecture's defaults leave open, or tie to their full sizes.
CONFIG_OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "blenderbot": {"max_position_embeddings": 512},
    "mamba2": {"num_heads": 8},
    **dict.fromkeys(("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe"), {"head_dim": 8}),
}


class Outcome(Enum):
    """What came of one architecture. The value is how the report names it."""

    WORKS = "works"
    NOT_BUILT = "cannot be built tiny"
    REFUSED = "refused"
    FAILS = "FAILS"
    WRONG = "WRONG"


class Verdict(NamedTuple):
    """An outcome, and its reason if it has one."""

    outcome: Outcome
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.outcome.value}: {self.reason}" if self.reason else self.outcome.value


WORKS = Verdict(Outcome.WORKS)


def shrink_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a transformers config, as a dict, with tiny sizes."""
    return {key: _shrink_value(key, value, config) for key, value in config.items()}


def _shrink_value(key: str, value: Any, config: dict[str, Any]) -> Any:
    num_layers = config.get("num_hidden_layers")
    tiny_num_layers = TINY_SIZES["num_hidden_layers"]
    if key == "per_layer_config":  # only the last layer keeps its entry
        for layer, layer_config in value.items():
            if int(layer) + 1 == num_layers and layer_config:
                return {tiny_num_layers - 1: shrink_config(layer_config)}
        return {}
    if isinstance(value, dict) and key.endswith("config"):
        return shrink_config(value)
    if key in TINY_SIZES and type(value) is int:
        if key == "head_dim" and "qk_rope_head_dim" in config:
            return TINY_SIZES["qk_rope_head_dim"]
        return TINY_SIZES[key]
    if key in ("initializer_range", "init_std"):
        return INITIALIZER_RANGE
    if key == "num_key_value_heads":  # it is None, and would be derived from the full sizes
        return TINY_SIZES[key]
    if isinstance(value, list) and num_layers and len(value) == num_layers:
        # It has an item for each layer, so the first ones and the last are kept.
        repeated = value * tiny_num_layers
        return repeated[: tiny_num_layers - 1] + value[-1:]
    if key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
        return tiny.EOS
    return value


def save_tiny_model(model_type: str, folder: Path) -> bool:
    """Save a tiny model with random weights, and return whether transformers itself can run it."""
    if model_type in tiny_vision.KINDS:
        tiny_vision.save_model(folder, model_type)
        return True

    auto_class = transformers.AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto_class = transformers.AutoModelForImageTextToText
    try:
        full_config = transformers.AutoConfig.for_model(model_type)
        tiny_settings = shrink_config(full_config.to_dict()) | CONFIG_OVERRIDES.get(model_type, {})
        config = type(full_config).from_dict(tiny_settings)
        with torch.device("meta"):
            if auto_class.from_config(config).num_parameters() > MAX_TINY_PARAMETERS:
                return False
        torch.manual_seed(0)
        templates.save_files(folder, "smollm2")
        auto_class.from_config(config, dtype=torch.float32).save_pretrained(folder)
        return bool(_logits(auto_class.from_pretrained(folder)).isfinite().all())
    except Exception:
        return False


@torch.no_grad()
def _logits(model: Any) -> torch.Tensor:
    input_ids = torch.arange(4, 14)[None]
    return model.eval()(input_ids=input_ids, use_cache=False).logits


def verdict(model_type: str, *overrides: str) -> Verdict:
    """Train a tiny model of this type for one step, and check that its export is the model that was trained."""
    trained_tensors: dict[str, torch.Tensor] = {}
    export_model = storage.export_model

    def record_and_export(weights: Any, *args: Any, **kwargs: Any) -> None:
        for name, tensor in weights.named_tensors():
            trained_tensors[name] = tensor.clone()
        export_model(weights, *args, **kwargs)

    with tempfile.TemporaryDirectory() as folder, patch.object(storage, "export_model", record_and_export):
        source = Path(folder, "source")
        output_dir = Path(folder, "run")
        if not save_tiny_model(model_type, source):
            return Verdict(Outcome.NOT_BUILT)
        records = tiny.write_jsonl(Path(folder, "records.jsonl"), tiny.rows(2))
        settings = [
            f"model.path={source}",
            "model.dtype=float32",
            "algorithm=orarl",
            f"data.train_files={records}",
            f"trainer.output_dir={output_dir}",
            "trainer.steps=1",
            "data.prompts_per_step=2",
            "rollout.n=4",
            "rollout.max_new_tokens=24",
            "actor.lr=1e-2",
            "reward.processes=0",
        ]
        try:
            config = load_config([*settings, *overrides])
            run = trainer.train(config)
        except InputError as error:
            # Only the first clause is kept, without the path, so that like refusals are listed together.
            first_clause = re.split("[:;]", str(error).replace(str(source), "it"))[0]
            return Verdict(Outcome.REFUSED, first_clause[:110])
        except Exception as error:
            return Verdict(Outcome.FAILS, brief(error, 150))

        gap = run.history()[-1].get("rollout/logprob_gap", 0)
        if not gap < MAX_LOG_PROB_GAP:  # NaN fails too
            return Verdict(Outcome.WRONG, "sampler and actor disagree")
        return _check_export(config, source, output_dir / "model", trained_tensors)


def _check_export(config: Config, source: Path, export: Path, trained_tensors: dict[str, torch.Tensor]) -> Verdict:
    has_same_tensors = load_file(source / "model.safetensors").keys() == load_file(export / "model.safetensors").keys()
    has_all_files = all((export / file.name).exists() for file in source.iterdir())
    if not has_same_tensors or not has_all_files:
        return Verdict(Outcome.WRONG, "a tensor or a file is lost")

    model_config = config.model.for_frozen_model(str(source))
    actor = load_model(str(source), model_config)
    untrained_logits = _logits(actor)
    actor.load_state_dict(trained_tensors, strict=False)
    trained_logits = _logits(actor)
    if torch.equal(trained_logits, untrained_logits):
        return Verdict(Outcome.WRONG, "the step changed nothing")
    if not trained_logits.isfinite().all():
        return Verdict(Outcome.WRONG, "the logits are not finite")
    exported_logits = _logits(load_model(str(export), model_config))
    if not torch.allclose(exported_logits, trained_logits, atol=1e-5):
        return Verdict(Outcome.WRONG, "the export has other logits")
    return WORKS


def main() -> None:
    """Print the architectures by their verdict, and fail if any is wrong or crashes."""
    known_types = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    model_types = sys.argv[1:] or sorted(known_types)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    verdict("llama")  # this imports, before the forks, what each process would otherwise import again

    types_by_verdict = defaultdict(list)
    with ProcessPool(1, max_tasks=1, context=multiprocessing.get_context("fork")) as pool:
        for model_type in model_types:
            try:
                result = pool.schedule(verdict, [model_type], timeout=TIMEOUT_S).result()
            except Exception as error:
                result = Verdict(Outcome.FAILS, brief(error, 150))
            types_by_verdict[result].append(model_type)
            print(model_type, result, file=sys.stderr, flush=True)

    print(f"{len(model_types)} architectures of transformers {transformers.__version__}:")
    for result, group in sorted(types_by_verdict.items(), key=lambda item: len(item[1]), reverse=True):
        print(f"{len(group):4} {result}: {' '.join(group)}")
    if any(result.outcome in (Outcome.WRONG, Outcome.FAILS) for result in types_by_verdict):
        sys.exit(1)


if __name__ == "__main__":
    main()
