"""The settings of every built-in method, and of some that combine many features."""

from tests.helpers.runs import ROOT

REWARDS = f"reward.function={ROOT}/tests/user_rewards.py"
MINE = f"{ROOT}/examples/my_method.py"
PLAIN = "orarl", "grpo", "dr_grpo", "xdr", "seed_grpo", "sft", "dapo", "rloo", "luffy", "distill"
METHODS = {name: [f"algorithm={name}"] for name in PLAIN} | {
    "gspo": ["algorithm=gspo", "actor.mini_batches=2", "algorithm.clip_low=0.2", "algorithm.clip_high=0.2"],
    "cispo": ["algorithm=cispo", "actor.mini_batches=2", "algorithm.aggregation=seq-mean-token-sum"],
    "reinforce_pp": ["algorithm=reinforce_pp", "rollout.n=1", "reference.kl_reward_coef=0.1"],
    "opmd": ["algorithm=opmd", "algorithm.baseline=logavgexp"],
    "listwise": ["algorithm=listwise", "algorithm.listwise_clip=true", "actor.passes=2", "maxent.beta=0.1"],
    "own": [
        "algorithm=grpo",
        f"algorithm.estimator={MINE}:leave_one_out",
        f"algorithm.stages=[advantage,'{MINE}:drop_weak_rows']",
        f"algorithm.loss={MINE}:weighted_reinforce",
    ],
    "every term": [
        *("reference.kl_loss_coef=0.1", "reference.kl_reward_coef=0.01", "maxent.beta=0.2", "actor.mini_batches=2"),
        *("entropy.loss_coef=0.05", "entropy.kl_gate=true", "entropy.reward_coef=0.1", "actor.importance_cap=2"),
        *("reference.ema=true", "reference.ema_warmup_steps=1", "reference.ema_interval=1", "reference.ema_decay=0.5"),
        *("algorithm.dynamic_sampling=true", "algorithm.clip_high=0.28", "rollout.top_p=0.9"),
    ],
}
