import torch

from orarl.trainer import Stage


class ThreePerToken(Stage):
    """Notes each token's id three times over."""

    def __call__(self, data):
        data = data[list(range(len(data)))]
        data.batch["three"] = data.batch["responses"][..., None] * torch.tensor([1, 2, 3])
        return data, {}


def checked(inputs):
    sampled = ~inputs.is_oracle
    expected = inputs.columns["responses"][..., None] * torch.tensor([1, 2, 3]) * sampled[:, None, None]
    return 0 * inputs.log_probs.sum(), {
        "own/wrong": (inputs.columns["three"] != expected).sum(),
        "own/rows": sampled.sum(),
    }


def swap_prompts(data):
    """Gives every other row the prompt of another group."""
    data = data[list(range(len(data)))]
    prompts = data.non_tensor_batch["prompt"]
    prompts[::2] = prompts[::-1][::2].copy()
    return data, {}


class Distance(Stage):
    models = ("reference",)

    def __call__(self, data):
        ours = self.context.with_log_probs(data).batch["old_log_probs"]
        return data, {"own/distance": (ours - self.context.log_probs_of("reference", data)).abs().max().item()}
