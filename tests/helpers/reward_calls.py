"""Score texts with reward functions, without a run around them."""

from contextlib import closing

from orarl.plugins import Inline
from orarl.types import Record
from orarl.workers.rewards.functions import Failure, Response
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rewards.settings import RewardConfig
from tests.helpers.runs import ROOT

FIELDS = {"level": 3, "data_source": "quiz", "extra_info": {"index": 7}}
RECORD = Record("quiz.jsonl line 1", "Say yes.", "yes", "extractive_qa", FIELDS)


def _import_path(function):
    if callable(function):
        return Inline(function)
    if ":" in function or function in ("task", "env"):
        return function
    return f"{ROOT}/tests/user_rewards.py:{function}"


def open_rewards(*functions, processes=0, **settings):
    """Open these rewards: callables, import paths, built-in names, or the names of functions in user_rewards.py."""
    import_paths = [_import_path(function) for function in functions]
    return closing(Rewards(RewardConfig(function=import_paths, processes=processes, **settings)))


def score(functions, texts, record=RECORD, **settings):
    """Check the rewards on the record, as a run does, and return each text's outcome."""
    with open_rewards(*functions, **settings) as rewards:
        rewards.check([record])
        return rewards.score([Response(text, [1], record) for text in texts])


def kinds(outcomes):
    """Return each outcome's reward, or the kind of its failure."""
    return [outcome.kind if isinstance(outcome, Failure) else outcome["overall"] for outcome in outcomes]
