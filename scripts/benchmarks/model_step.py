"""Time a video step on a random Qwen3.5, with a shared prefix and with padding. It needs only torch and transformers.

python scripts/benchmarks/model_step.py [small | 4b] [--frames N]

The step has one clip, 8 samples of 16 tokens, and an update on 4 of them. `4b` needs a GPU with 80 GB. The optimiser
does not step, as that costs both paths the same.
"""

import argparse
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from orarl.models import find_family
from orarl.models.families.qwen_vl import Qwen3Format
from orarl.runtime.heap import release_memory
from orarl.runtime.process import prepare_process
from orarl.types import Media, Prompt
from orarl.workers.backends import backends_for
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Policy, ResponseGroup, SharedPrefixPolicy
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.rollout.interface import Request, Sampling
from orarl.workers.rollout.sampling import Sample, sample
from orarl.workers.weights.local import Weights

IMAGE, VIDEO, VISION_START, VISION_END = range(4)  # token ids
FRAME_SIZE = (256, 480)
TOKENS_PER_FRAME_PAIR = 120
SAMPLES = 8
TRAINED_ROWS = 4
RESPONSE_TOKENS = 16
DISTRIBUTION = Distribution(banned=(IMAGE, VIDEO))


class ModelSize(NamedTuple):
    """The configs of the language model and of the vision tower, and the default number of frames."""

    text: dict[str, int]
    tower: dict[str, int]
    frames: int


SIZES = {
    "small": ModelSize(
        text={
            "hidden_size": 256,
            "intermediate_size": 896,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
            "vocab_size": 8192,
        },
        tower={"depth": 1, "hidden_size": 64, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 256},
        frames=32,
    ),
    "4b": ModelSize(
        text={
            "hidden_size": 2560,
            "intermediate_size": 9216,
            "num_hidden_layers": 32,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "vocab_size": 248320,
        },
        tower={"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560},
        frames=64,
    ),
}


class StepResult(NamedTuple):
    """The times of one step, and the first layer's gradient."""

    rollout_s: float
    update_s: float
    gradient: torch.Tensor


class RandomFrames(Qwen3Format):
    """Qwen3's vision format, with random pixels in place of a processor and a clip."""

    patch_size = 16
    temporal_patch = 2
    factor = 32

    def __init__(self) -> None:
        tokenizer = SimpleNamespace(convert_tokens_to_ids=lambda _: [IMAGE, VIDEO])
        self.processor = SimpleNamespace(tokenizer=tokenizer, image_token_id=IMAGE, video_token_id=VIDEO)
        self.feature_tokens = ()

    def feature_count(self, media: Media) -> int:
        return TOKENS_PER_FRAME_PAIR * len(media.times) // 2

    def pixels(self, media: Media, frames: np.ndarray) -> dict[str, Any]:
        height, width = media.size
        frame_pairs = len(media.times) // self.temporal_patch
        grid = torch.tensor([[frame_pairs, height // self.patch_size, width // self.patch_size]])
        values_per_patch = 3 * self.temporal_patch * self.patch_size**2
        values = torch.randn(int(grid.prod()), values_per_patch, generator=torch.Generator().manual_seed(0))
        return {"pixel_values_videos": values, "video_grid_thw": grid}


def make_model(size: ModelSize) -> Any:
    """Return a random Qwen3.5 with a frozen vision tower."""
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=dict(size.text),
        vision_config=dict(size.tower),
        tie_word_embeddings=True,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.visual.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, so that the prompt's state matters to the gradient
            parameter.data.uniform_(-5, -2)
    return model


def make_prompt(frames: int) -> Prompt:
    """Return a clip at two frames a second, followed by a question of 32 tokens."""
    media = Media("video", "", FRAME_SIZE, tuple(np.arange(frames) / 2), frames / 2)
    timestamp = [5, 6, 7]
    frame_pair = [*timestamp, VISION_START, *[VIDEO] * TOKENS_PER_FRAME_PAIR, VISION_END]
    question = list(range(8, 40))
    return Prompt(np.array(frame_pair * (frames // 2) + question), (media,))


def now() -> float:
    """Return the time once the device has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def roll_out(policy: Policy, prompt: Prompt) -> None:
    """Sample the group. The prefill is not kept, so the update computes the prompt again."""
    if isinstance(policy, SharedPrefixPolicy):
        decoder = policy.decoder(policy.encode([prompt]) * SAMPLES, RESPONSE_TOKENS, policy.prepare_decoding())
    else:
        assert isinstance(policy, PaddedPolicy)
        decoder = policy.decoder(prompt, SAMPLES)
    sampling = Sampling(RESPONSE_TOKENS, DISTRIBUTION, eos_ids=())
    samples = [Sample.of(Request(prompt, (seed,)), sampling) for seed in range(SAMPLES)]
    for _ in sample(decoder, samples, sampling, str, policy.backend.check_every):
        pass


def time_step(size: ModelSize, prompt: Prompt, share_prefix: bool) -> StepResult:
    """Run the step twice, and return the second one's result."""
    device = choose_device()
    model = make_model(size)
    dtype = compute_dtype("auto", model.config)
    backend = backends_for("auto", device.type, dtype)[0]
    family = find_family(model.config)
    policy = make_policy(model, family, backend, share_prefix=share_prefix, checkpointing=device.type == "cuda")
    weights = Weights(policy, device, dtype)
    responses = np.random.default_rng(0).integers(4, 8192, (TRAINED_ROWS, RESPONSE_TOKENS)).tolist()

    for _ in range(2):
        weights.clear_gradients()
        store = MediaStore(0)
        store.frames[prompt.media[0]] = np.empty(0)
        policy.vision = Vision(policy.model, RandomFrames(), store, frozen=True)
        start = now()
        roll_out(policy, prompt)
        sampled = now()
        weights.backward([policy.score([ResponseGroup(prompt, responses)], DISTRIBUTION).log_probs.mean()])
        updated = now()

    first_layer = [weights.gradient(name) for name in weights.trainable if ".layers.0." in name]
    gradient = torch.cat([part.float().cpu().flatten() for part in first_layer if part is not None])
    return StepResult(sampled - start, updated - sampled, gradient)


def main() -> None:
    """Time both paths, and compare their gradients."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", default="small", choices=SIZES)
    parser.add_argument("--frames", type=int)
    arguments = parser.parse_args()
    prepare_process()
    size = SIZES[arguments.shape]
    prompt = make_prompt(arguments.frames or size.frames)
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"{prompt.length} prompt tokens on {device_name}")

    gradients = {}
    for path in ("shared", "padded"):
        result = time_step(size, prompt, share_prefix=path == "shared")
        release_memory()
        gradients[path] = result.gradient
        print(f"{path}: rollout {result.rollout_s:.2f} s, update {result.update_s:.2f} s", flush=True)
    difference = (gradients["shared"] - gradients["padded"]).norm() / gradients["padded"].norm()
    print(f"The first layer's gradients differ by {difference:.1e} of their norm.")


if __name__ == "__main__":
    main()
