"""What users might write: stages and losses, some of which misbehave."""

import os
import signal
import time

import numpy as np
import torch

from orarl.batch import with_columns
from orarl.trainer import Stage


class Signal(Stage):
    """Sends the process a signal in the middle of a step."""

    def __init__(self, context, step, name="SIGINT"):
        super().__init__(context)
        self.step, self.signal = step, signal.Signals[name]

    def __call__(self, data):
        if self.context.step == self.step and not os.environ.get("RESUMED"):
            os.kill(os.getpid(), self.signal)
        return data, {}


class Counting(Stage):
    updates = 0

    def __call__(self, data):
        return data, {}

    def after_update(self, metrics):
        self.updates += 1
        return {"counted": self.updates}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


def as_turns(data):
    """Pretends that the 8 samples of a group are 4 episodes of 2 turns."""
    data = data[np.arange(len(data))]
    data.non_tensor_batch["run_id"], data.non_tensor_batch["turn"] = divmod(data.non_tensor_batch["sample"], 2)
    return data, {}


def pause(data, seconds):
    time.sleep(seconds)
    return data, {}


def nan_loss(inputs):
    import torch.distributed as dist

    healthy = dist.is_initialized() and dist.get_rank() == 0
    return inputs.token_mean(inputs.log_probs) * (1 if healthy else float("nan"))


def dying_loss(inputs):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return inputs.token_mean(inputs.log_probs)


def raising_loss(inputs):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        raise ZeroDivisionError("only on rank one")
    return inputs.token_mean(inputs.log_probs)


def greedy_loss(inputs):
    return inputs.log_probs.new_empty(2**45).sum()


class StepColumn(Stage):
    def __call__(self, data):
        return with_columns(data, step=torch.full([len(data)], self.context.step)), {}


def failing_loss(inputs, while_there_is):
    if inputs.columns["step"][0] == 3 and os.path.exists(while_there_is):
        raise ZeroDivisionError("in step 3")
    return inputs.token_mean(-inputs.advantages * inputs.log_probs)
