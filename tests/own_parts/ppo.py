import torch

from orarl.algorithm import term


@term(columns=("advantages",), whole_groups=False, skips_zero_advantage=True, masked=True)
def ppo(inputs):
    """A user's copy of ours."""
    advantages, ratio = inputs.advantages, (inputs.log_probs - inputs.old_log_probs).clamp(-20, 20).exp()
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    return inputs.token_mean(torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses))


def own_advantages(inputs):
    """Dr. GRPO's advantages, made in the loss and summed by hand. It declares nothing."""
    rewards = inputs.columns["row_reward"]
    same = (inputs.group[:, None] == inputs.group).float()
    advantages = rewards - same @ rewards / same.sum(1)
    return -(advantages[:, None] * inputs.log_probs * inputs.response_mask).sum() / inputs.total_tokens


def row_rewards(data):
    data = data[list(range(len(data)))]
    data.batch["row_reward"] = data.batch["token_level_rewards"].sum(1)
    return data, {}
