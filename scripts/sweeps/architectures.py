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
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from pebble import ProcessPool
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto as auto

from orarl.config.loading import load_config
from orarl.errors import InputError, brief
from orarl.trainer import build
from orarl.workers.weights import storage
from orarl.workers.weights.loading import load_model
from tests.helpers import templates, tiny, tiny_vision

WORKS, UNBUILT = "works", "cannot be built tiny"
SIZES = {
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
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# What an architecture's defaults leave open, or tie to their own sizes.
OWN: dict[str, dict[str, Any]] = {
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


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    result, layers = {}, config.get("num_hidden_layers")
    for name, value in config.items():
        if name == "per_layer_config":
            last = next((sizes for number, sizes in value.items() if int(number) + 1 == layers), None)
            value = {SMALL["num_hidden_layers"] - 1: shrunk(last)} if last else {}
        elif isinstance(value, dict) and name.endswith("config"):
            value = shrunk(value)
        elif name in SMALL and type(value) is int:
            value = 4 if name == "head_dim" and "qk_rope_head_dim" in config else SMALL[name]
        elif name in ("initializer_range", "init_std"):  # enough for a fault to show
            value = 0.15
        elif name == "num_key_value_heads":
            value = 4
        elif isinstance(value, list) and layers and len(value) == layers:
            value = (value * 4)[:3] + value[-1:]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = tiny.EOS
        result[name] = value
    return result


def save_tiny(kind: str, folder: Path) -> bool:
    """Whether transformers itself can run the model at that size."""
    if kind in tiny_vision.KINDS:
        tiny_vision.save_model(folder, kind)
        return True
    loader = transformers.AutoModelForCausalLM
    if kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        loader = transformers.AutoModelForImageTextToText
    try:
        full = transformers.AutoConfig.for_model(kind)
        config = type(full).from_dict(shrunk(full.to_dict()) | OWN.get(kind, {}))
        with torch.device("meta"):
            if loader.from_config(config).num_parameters() > 3e7:
                return False
        torch.manual_seed(0)
        templates.save_files(folder, "smollm2")
        loader.from_config(config, dtype=torch.float32).save_pretrained(folder)
        return bool(_logits(loader.from_pretrained(folder)).isfinite().all())
    except Exception:
        return False


@torch.no_grad()
def _logits(model: Any) -> torch.Tensor:
    return model.eval()(input_ids=torch.arange(4, 14)[None], use_cache=False).logits


def verdict(kind: str, *overrides: str) -> str:
    trained, export = {}, storage.export_model

    def noting(weights: Any, *rest: Any) -> None:
        trained.update({name: tensor.clone() for name, tensor in weights.named_tensors()})
        export(weights, *rest)

    with tempfile.TemporaryDirectory() as scratch, patch.object(storage, "export_model", noting):
        source, result = Path(scratch, "source"), Path(scratch, "run", "model")
        if not save_tiny(kind, source):
            return UNBUILT
        records = tiny.write_jsonl(Path(scratch, "records.jsonl"), tiny.rows(2))
        settings = [f"model.path={source}", f"data.train_files={records}", f"trainer.output_dir={result.parent}"]
        settings += ["trainer.steps=1", "rollout.n=4", "data.prompts_per_step=2", "actor.lr=1e-2", "reward.processes=0"]
        try:
            run = build.train(config := load_config([*settings, "rollout.max_new_tokens=24", *overrides]))
        except InputError as error:
            return "refused: " + re.split("[:;]", str(error).replace(str(source), "it"))[0][:110]
        except Exception as error:
            return f"FAILS: {brief(error, 150)}"
        if not run.history()[-1].get("rollout/logprob_gap", 0) < 5e-3:
            return "WRONG: sampler and actor disagree"
        before, after = (load_file(folder / "model.safetensors") for folder in (source, result))
        if before.keys() != after.keys() or {p.name for p in source.iterdir()} - {p.name for p in result.iterdir()}:
            return "WRONG: a tensor or a file is lost"
        plain = config.model.plain(str(source))
        actor = load_model(str(source), plain)
        untrained = _logits(actor)
        actor.load_state_dict(trained, strict=False)
        if torch.equal(_logits(actor), untrained):
            return "WRONG: the step changed nothing"
        if not _logits(actor).isfinite().all():
            return "WRONG: the logits are not finite"
        same = torch.allclose(_logits(load_model(str(result), plain)), _logits(actor), atol=1e-5)
        return WORKS if same else "WRONG: the export has other logits"


def main() -> None:
    known = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    kinds, found = sys.argv[1:] or sorted(known), defaultdict(list)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    verdict("llama")  # imports what each process would
    with ProcessPool(1, max_tasks=1, context=multiprocessing.get_context("fork")) as pool:
        for kind in kinds:
            try:
                text = pool.schedule(verdict, [kind], timeout=120).result()
            except Exception as error:
                text = f"FAILS: {brief(error, 150)}"
            found[text].append(kind)
            print(kind, text, file=sys.stderr, flush=True)
    print(f"{len(kinds)} architectures of transformers {transformers.__version__}:")
    for text, listed in sorted(found.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(listed):4} {text}: {' '.join(listed)}")
    raise SystemExit(any(text.startswith(("WRONG", "FAILS")) for text in found))


if __name__ == "__main__":
    main()
