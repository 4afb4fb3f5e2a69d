"""All that differs between the releases of torch, transformers, PyAV and vLLM that we admit.

When `setup.py` drops a release, delete what only that release needs. Importing this module loads none of them.
"""

from functools import cache
from importlib.metadata import version
from typing import Any

from packaging.version import Version

# The names under which a model returns its KV cache, and takes it back. Newer transformers use the first.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Python 3.13 pickles a path under the second name. A checkpoint's index holds one.
PATHLIB_MODULES = ("pathlib", "pathlib._local")


@cache
def is_at_least(package: str, release: str) -> bool:
    """Say whether the installed package is this release or a later one. A pre-release counts as its release."""
    return Version(version(package)).release >= Version(release).release


def varlen_attention_options() -> dict[str, Any]:
    """Return what torch's `varlen_attn` needs in order to take fewer key heads than query heads."""
    return {"enable_gqa": True} if is_at_least("torch", "2.12") else {}


def video_open_options() -> dict[str, Any]:
    """Return what `av.open` needs in order to open a video whose metadata are not UTF-8."""
    return {} if is_at_least("av", "19") else {"metadata_errors": "ignore"}


def lfm2_passes_keywords() -> bool:
    """Say whether LFM2's blocks hand their keyword arguments on to their convolution."""
    return is_at_least("transformers", "5.22")


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer where a model's layers differ in size, as in Gemma 4, and else just `config`."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config]


def keep_layers(config: Any, indices: list[int]) -> None:
    """Change a language model's config, so that it has only the layers at these indices."""
    overrides = {int(index): values for index, values in config.to_dict().get("per_layer_config", {}).items()}
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[index] for index in indices]
    config.num_hidden_layers = len(indices)
    if overrides:
        config.per_layer_config = {new: overrides.get(old, {}) for new, old in enumerate(indices)}
    if getattr(config, "num_kv_shared_layers", 0):  # the layers whose keys and values they reused may be gone
        config.num_kv_shared_layers = 0


def smolvlm_image_text(processor: Any) -> str:
    """Return the tokens that SmolVLM's processor writes for an image of one tile."""
    if hasattr(processor, "expand_text_with_image_tokens"):
        return processor.expand_text_with_image_tokens([processor.image_token], [[0]], [[0]])[0]
    return processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)


def smolvlm_video_text(processor: Any, video_inputs: dict[str, Any]) -> str:
    """Return the tokens that SmolVLM's processor writes for the one video of `video_inputs`."""
    if hasattr(processor, "expand_text_with_video_tokens"):
        return processor.expand_text_with_video_tokens([processor.video_token], video_inputs)[0]
    return processor.replace_video_token(video_inputs, 0)


def qwen_deepstack_features(tower_output: Any) -> list[Any]:
    """Return the features that Qwen3-VL adds to its first layers, for one image or video."""
    layers = tower_output.get("deepstack_features") or ()
    return [features[0] if isinstance(features, tuple) else features for features in layers]  # split by item, or not


def smolvlm_features(tower_output: Any) -> Any:
    """Return the features [tokens, H] of one image or video from the output of SmolVLM's tower."""
    features = tower_output.pooler_output
    return features[0] if isinstance(features, list) else features.flatten(0, 1)  # split by item, or by tile


def vllm_seeds_rows_in_one_kernel(vllm_config: Any) -> bool:
    """Say whether vLLM has its second model runner for this model. Its newest releases have no other."""
    return getattr(vllm_config, "use_v2_model_runner", True)
