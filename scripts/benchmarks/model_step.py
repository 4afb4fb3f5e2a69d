"""A video step on a random Qwen3.5, with the prompt shared and padded. It needs only torch and transformers.

python scripts/benchmarks/model_step.py [small | 4b] [--frames N]

One clip, 8 samples of 16 tokens, and an update on 4 of them. `4b` needs a GPU with 80 GB; it does not step the
optimiser, which costs both paths the same.
"""

import argparse
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from orarl.models import find_family
from orarl.models.families.qwen_vl import Qwen3Format
from orarl.runtime.process import prepare_process, release_memory
from orarl.types import Media, Prompt
from orarl.workers.backends import backends_for
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import Replies
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.rollout.interface import Request, Sampling
from orarl.workers.rollout.sampling import Sample, sample
from orarl.workers.weights.local import Weights

KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
KEYS += " linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim vocab_size"
SHAPES = {  # the language model; the tower's depth, width and heads; frames
    "small": ((256, 896, 4, 2, 1, 256, 2, 4, 64, 64, 8192), (1, 64, 2), 32),
    "4b": ((2560, 9216, 32, 16, 4, 256, 16, 32, 128, 128, 248320), (24, 1024, 16), 64),
}
IMAGE, VIDEO, START, END = range(4)
SIZE = 256, 480  # 120 tokens for a pair of frames


class RandomFrames(Qwen3Format):
    """The family with no processor and no clip."""

    patch, temporal_patch, factor = 16, 2, 32

    def __init__(self) -> None:
        tokenizer = SimpleNamespace(convert_tokens_to_ids=lambda _: [IMAGE, VIDEO])
        self.processor, self.feature_tokens = (
            SimpleNamespace(tokenizer=tokenizer, image_token_id=IMAGE, video_token_id=VIDEO),
            (),
        )

    def feature_count(self, media: Media) -> int:
        return 120 * len(media.times) // 2

    def pixels(self, media: Media, frames: np.ndarray) -> dict[str, Any]:
        grid = torch.tensor([self._grid(media)])
        values = torch.randn(int(grid.prod()), 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(0))
        return {"pixel_values_videos": values, "video_grid_thw": grid}


def make_model(shape: str) -> Any:
    sizes, (depth, width, heads), _ = SHAPES[shape]
    text = dict(zip(KEYS.split(), sizes, strict=True))
    tower = {"depth": depth, "hidden_size": width, "intermediate_size": 4 * width, "num_heads": heads}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=text,
        vision_config=tower | {"out_hidden_size": sizes[0]},
        tie_word_embeddings=True,
        **ids,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.model.visual.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # slow decay, so that the prompt's state matters to the gradient
            parameter.data.uniform_(-5, -2)
    return model


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def step(shape: str, prompt: Prompt, shared: bool) -> tuple[float, float, dict[str, torch.Tensor]]:
    """Seconds of the second rollout and update, and some gradients. The update makes its own pass over the prompt."""
    cuda, distribution = torch.cuda.is_available(), Distribution(banned=(IMAGE, VIDEO))
    model, backend = make_model(shape), backends_for("auto", choose_device().type, compute_dtype("auto"))[0]
    policy: Any = make_policy(model, find_family(model.config), backend, share_prefix=shared, checkpointing=cuda)
    weights = Weights(policy, choose_device(), compute_dtype("auto"))
    responses = np.random.default_rng(0).integers(4, 8192, (4, 16)).tolist()
    for _ in range(2):
        for master in weights.trainable.values():
            master.grad = None
        policy.vision = Vision(policy.model, RandomFrames(), MediaStore(0), frozen=True)
        policy.vision.store.frames[prompt.media[0]] = np.empty(0)
        start = now()
        with torch.no_grad():
            decoder = policy.decoder(policy.encode([prompt]) * 8, 16) if shared else policy.decoder(prompt, 8)
            sampling = Sampling(16, distribution, ())
            samples = [Sample.of(Request(prompt, (number,)), sampling) for number in range(8)]
            list(sample(decoder, samples, sampling, str, backend.check_every))
        sampled = now()
        policy.score([Replies(prompt, responses)], distribution).log_probs.mean().backward()
        updated = now()
    grads = {name: p.grad.cpu() for name, p in weights.trainable.items() if ".layers.0." in name and p.grad is not None}
    return sampled - start, updated - sampled, grads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", nargs="?", default="small", choices=SHAPES)
    parser.add_argument("--frames", type=int)
    arguments = parser.parse_args()
    prepare_process()
    frames = arguments.frames or SHAPES[arguments.shape][2]
    media = Media("video", "", SIZE, tuple(np.arange(frames) / 2), frames / 2)
    prompt = Prompt(np.array([5, 6, 7, START, *[VIDEO] * 120, END] * (frames // 2) + list(range(8, 40))), (media,))
    print(
        f"{prompt.length} prompt tokens on {torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'}"
    )
    grads = []
    for shared in (True, False):
        rollout, update, gradient = step(arguments.shape, prompt, shared)
        release_memory()
        grads.append(torch.cat([tensor.flatten() for tensor in gradient.values()]))
        print(f"{'shared' if shared else 'padded'}: rollout {rollout:.2f} s, update {update:.2f} s", flush=True)
    print(f"The first layer's gradients differ by {(grads[0] - grads[1]).norm() / grads[1].norm():.1e} of their norm.")


if __name__ == "__main__":
    main()
