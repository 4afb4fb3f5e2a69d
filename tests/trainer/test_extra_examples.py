"""Examples of the few records that a user hands to a run under way."""

import logging
from contextlib import ExitStack, closing

import pytest

from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.prompts.records.reading import read_records
from orarl.trainer.dataset.examples import ExampleBuilder
from orarl.trainer.run.settings import load_config
from orarl.workers.rewards.routing import Rewards
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import rewards

MAX_NEW_TOKENS = 64
ANIMALS = [{"prompt": f"Name animal {index}.", "answer": "a cat"} for index in range(4)]
SUM = {"prompt": "What is 40 + 30?", "answer": "70"}


class Run:
    """A builder that has built a training set and was closed, as it is after a run's set-up."""

    def __init__(self, folder, rows, overrides, stack):
        self.folder = folder
        self.overrides = overrides
        self.config = config = load_config(overrides)
        self.builder = ExampleBuilder(
            data=config.data,
            tools=config.tools,
            env=config.env,
            media=config.media,
            method=config.algorithm,
            files=ModelFiles(config.model.path, config.model),
            rewards=stack.enter_context(closing(Rewards(config.reward))),
        )
        stack.callback(self.builder.close)
        self.training = self.builder.training(self.read(rows, "train.jsonl"), config.media, MAX_NEW_TOKENS)
        self.builder.close()

    def read(self, rows, name):
        path = tiny.write_jsonl(self.folder / name, rows)
        data = load_config([*self.overrides, f"data.train_files={path}"]).data
        return read_records(data, "train", self.config.reward.function, False)

    def build_extra(self, rows, max_new_tokens=MAX_NEW_TOKENS):
        return self.builder.build_extra(self.read(rows, "extra.jsonl"), self.config.media, max_new_tokens)


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    return tiny_agent.save_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def start_run(bytes_model, tmp_path):
    with ExitStack() as stack:

        def start(rows, *overrides):
            return Run(
                tmp_path,
                rows,
                [f"model.path={bytes_model}", "reward.processes=0", "algorithm=orarl", *overrides],
                stack,
            )

        yield start


def oracle_texts(examples):
    return [example.oracle.text if example.oracle else None for example in examples]


def logged_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_training_records_get_the_prompts_and_oracles_of_the_training_set(start_run):
    run = start_run(ANIMALS, "data.task=extractive_qa")
    examples = run.build_extra(ANIMALS)
    assert [example.prompt for example in examples] == [example.prompt for example in run.training.examples]
    assert oracle_texts(examples) == ["a cat"] * 4


def test_a_method_without_oracles_gets_none(start_run):
    run = start_run(ANIMALS, "data.task=extractive_qa", "algorithm=grpo")
    assert oracle_texts(run.build_extra(ANIMALS)) == [None] * 4


@pytest.mark.parametrize(
    ("row", "max_new_tokens", "cause"),
    [
        ({"prompt": "x" * 400, "answer": "A"}, 64, "data.max_prompt_tokens=300"),
        ({"prompt": "?", "answer": "70"}, 64, "'70'"),
        ({"prompt": "x" * 100, "answer": "A"}, 3980, "4096"),
    ],
)
def test_a_record_that_training_would_drop_is_an_error(start_run, row, max_new_tokens, cause):
    good = {"prompt": "?", "answer": "A"}
    run = start_run([good], "data.task=video_qa", "data.max_prompt_tokens=300")
    with pytest.raises(InputError, match=f"extra.jsonl line 2.*{cause}"):
        run.build_extra([good, row], max_new_tokens)


def test_supervised_training_cannot_take_a_record_without_an_oracle(start_run):
    run = start_run(ANIMALS, "data.task=extractive_qa", "algorithm=sft")
    with pytest.raises(InputError, match="extra.jsonl line 1.*rollout.max_new_tokens=3"):
        run.build_extra(ANIMALS, max_new_tokens=3)


def test_records_lose_their_oracles_with_one_warning_for_each_reason(start_run, caplog):
    run = start_run(ANIMALS, rewards("native"))
    wrong = {"prompt": "?", "answer": "a cat", "oracle": "a dog"}
    overlong = {"prompt": "?", "answer": "a cat " * 20 + "too"}
    caplog.clear()
    for _ in range(2):
        assert oracle_texts(run.build_extra([wrong, wrong, wrong, overlong, ANIMALS[0]])) == [None] * 4 + ["a cat"]
    assert len(caplog.records) == 2
    assert "extra.jsonl line 1" in logged_warnings(caplog)[0]
    assert f"rollout.max_new_tokens={MAX_NEW_TOKENS}" in logged_warnings(caplog)[1]


def test_a_number_is_imitated_if_its_source_was_in_the_training_set(start_run):
    run = start_run([*ANIMALS, SUM], rewards("native"))
    assert oracle_texts(run.training.examples)[-1] == "70"
    assert oracle_texts(run.build_extra([SUM])) == ["70"]


def test_a_number_of_an_unknown_source_is_not_imitated(start_run, caplog):
    run = start_run(ANIMALS, rewards("native"))
    assert oracle_texts(run.build_extra([SUM | {"data_source": "sums"}])) == [None]
    assert "data.imitate_answers=true" in logged_warnings(caplog)[-1]


def test_tools_start_again_after_the_builder_was_closed(start_run):
    row = SUM | {"tool_calls": [{"name": "echo", "arguments": {"times": 2}}]}
    run = start_run([SUM | {"tool_calls": []}], rewards("native"), f"tools.functions={tiny_agent.TOOLS}:echo")
    (example,) = run.build_extra([row], max_new_tokens=500)
    assert [call.result for call in example.oracle.episode.calls] == ["ho ho"]
