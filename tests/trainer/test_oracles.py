"""What becomes an oracle, and what is refused because it would teach the wrong thing."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from orarl.algorithm import compute_orarl_advantages
from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.text import TextCodec
from orarl.runtime import refusals
from orarl.trainer import build
from orarl.trainer.dataset.oracle_checks import OracleChecker, Start
from orarl.trainer.dataset.training_set import BARE_LABEL, NO_REWARD, NO_TOOL_CALLS
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.schedule import default_lr
from orarl.workers.rewards.pool import RewardPool
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import assert_same_weights, groups, rewards, series

SYSTEM = {"role": "system", "content": "Reply as <reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"}
SUMS = [{"prompt": f"What is {n} + 30?", "answer": str(n + 30)} for n in range(40, 46)]
CHATS = [row | {"prompt": [SYSTEM, {"role": "user", "content": row["prompt"]}]} for row in SUMS]
WORDS = [{"prompt": f"Name animal {n}.", "answer": "a cat"} for n in range(6)]
GSM8K_REWARDS = rewards("xml_correct", "xml_format", "xml_integer")


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    """Its tokenizer spells any text."""
    return tiny_agent.save_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def check(bytes_model, tmp_path):
    """The training set that a run would have."""

    def run(rows, *overrides):
        own = [f"model.path={bytes_model}", f"data.train_files={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
        with build.planned(load_config([*own, "reward.processes=0", *overrides])) as plan:
            run.config, run.context = plan.config, plan.step.context
            run.setup = lambda: build.worker_setup(
                plan.config, run.context.files, plan.training.examples, {}, plan.step
            )
            return plan.training

    return run


def texts(training):
    return [example.oracle and example.oracle.text for example in training.examples]


def test_a_final_answer_is_no_oracle_for_maths_and_a_worked_one_is(check):
    bare = ["7", "#### 7", r"The answer is $\boxed{7}$.", r"\begin{pmatrix}" + " 1 & 2 \\\\" * 9 + r"\end{pmatrix}"]
    rows = [{"prompt": "?", "answer": answer} for answer in [*bare, "3 + 4 = 7\n#### 7"]]
    training = check([*rows, {"prompt": "?", "answer": "7", "oracle": r"\boxed{7}"}], "data.task=math")
    assert texts(training) == [None] * 4 + ["3 + 4 = 7\n\\boxed{7}", r"\boxed{7}"]
    assert list(training.without_oracle) == [BARE_LABEL] and "Oracles: 2 of 6 records have one" in training.report()
    assert all(texts(check(SUMS, "data.task=math", "algorithm=sft")))


@pytest.mark.parametrize(
    ("row", "overrides", "stays"),
    [
        ({}, [rewards("last_number"), "data.imitate_answers=false"], False),
        ({}, [rewards("native"), "data.imitate_answers=true"], True),
        ({}, ["data.task=math", "data.imitate_answers=true"], True),
        ({}, [rewards("native"), "rollout.max_new_tokens=8"], True),
        ({"answer": "40 + 30 = 70\n70"}, [rewards("last_number")], True),
        ({"answer": "Restart it twice."}, [rewards("constant")], True),
        ({"answer": {"age": 7}}, [rewards("constant")], True),
        ({"answer": "Wait. " * 20}, [rewards("constant"), "+data.chat_template_kwargs.enable_thinking=true"], False),
        ({}, ["data.task=extractive_qa"], True),
        ({}, ["data.task=extractive_qa", "+data.chat_template_kwargs.enable_thinking=true"], False),
        ({"answer": "B"}, ["data.task=video_qa"], True),
        ({"answer": [1, 2]}, ["data.task=temporal_grounding"], True),
        ({"answer": [1, 2], "prompt": "Think in <think></think> tags."}, ["data.task=temporal_grounding"], False),
    ],
)
def test_a_bare_label_stays_unless_the_reply_should_reason(check, row, overrides, stays):
    assert [bool(text) for text in texts(check([own | row for own in SUMS], *overrides))] == [stays] * 6


@pytest.mark.parametrize("label", ["70", "B", "#### 70", r"\boxed{\frac{1}{2}}", "The answer is 70.", "3x + 2"])
def test_bare_values_under_a_users_reward_are_refused_with_the_setting_for_each_reading(check, label):
    with pytest.raises(InputError, match="data.imitate_answers=false.*data.imitate_answers=true"):
        check([row | {"answer": label} for row in SUMS], rewards("constant"))


def test_the_other_labels_of_a_source_say_what_a_number_among_them_is(check):
    assert all(texts(check([*WORDS, SUMS[0]], rewards("constant"))))
    worked = {"prompt": "?", "answer": "3 + 4 = 7\n7"}
    assert texts(check([worked, *SUMS], rewards("constant"))) == [worked["answer"], *[None] * 6]


def test_each_source_may_say_what_its_labels_are(check, tmp_path):
    ratings = tiny.write_jsonl(tmp_path / "ratings.jsonl", SUMS[:1])
    sources = f"[{{path:{ratings},imitate_answers:true}},{{path:{tmp_path / 'rows.jsonl'},imitate_answers:false}}]"
    assert texts(check(SUMS[:2], rewards("constant"), f"data.train_files={sources}")) == ["70", None, None]


@pytest.mark.parametrize("folder", ["", "/moved"])
def test_a_resumed_run_of_an_earlier_release_keeps_the_oracles_that_it_had(check, tmp_path, folder):
    examples = check(SUMS, rewards("nothing"), "data.imitate_answers=true", "data.min_oracle_reward=null").examples
    RunFolder(tmp_path).write_unused({}, {BARE_LABEL: [f"{folder}{examples[2].record.where}: '72'"]})
    parts = {"writer": check.context.writer, "rewards": check.context.rewards, "samples": True}
    with refusals.waiving(True) as refused:
        problems = OracleChecker(load_config().data, start=Start(recorded_in=tmp_path), **parts).check_training_set(
            examples, (), None
        )
    assert problems == {2: (BARE_LABEL, "'72'")}
    assert not refused


@pytest.fixture
def scored(monkeypatch):
    """The text of each answer that any reward is given."""
    seen, run = [], RewardPool._run

    def noted(self, function, answers, **options):
        seen.extend(answer.text for answer in answers)
        return run(self, function, answers, **options)

    monkeypatch.setattr(RewardPool, "_run", noted)
    return seen


def test_a_start_shows_a_users_reward_each_oracle_once_and_says_so(check, scored, caplog):
    rows = [{"prompt": "?", "answer": f"the one that is called {n}"} for n in range(64)]
    check(rows, rewards("native"))
    assert scored == [row["answer"] for row in rows]
    assert "64 oracles" in caplog.text


def test_a_dry_run_tries_a_few_oracles(check, scored):
    assert all(texts(check(WORDS * 10, rewards("native"), "trainer.dry_run=true")))
    assert len(scored) == 8


@pytest.mark.parametrize("settings", [["data.task=extractive_qa"], [rewards("native"), "data.min_oracle_reward=null"]])
def test_no_oracle_is_scored_where_that_could_change_nothing(check, scored, settings):
    assert all(texts(check(WORDS, *settings)))
    assert not scored


def test_supervised_training_without_validation_needs_no_task(check):
    chats = [{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}] * 2
    assert texts(check(chats, "algorithm=sft")) == ["Hello."] * 2
    assert texts(check(WORDS, "algorithm=sft")) == ["a cat"] * 6


def test_auto_without_any_oracle_has_the_rate_and_the_reference_of_grpo(check):
    def planned(method):
        check(SUMS, "data.task=math", "model.lora_rank=2", "reference.kl_loss_coef=0.1", f"algorithm={method}")
        return check.config.actor.lr, check.setup().frozen

    assert planned("auto") == planned("grpo")


@pytest.mark.parametrize(("opening", "stays"), [("<think>", False), ("<think>\n\n</think>", True)])
def test_a_template_that_opens_a_thought_expects_one(check, tmp_path, opening, stays):
    model = tiny_agent.save_model(tmp_path / "model", template=tiny_agent.TEMPLATE + opening)
    assert bool(texts(check(SUMS, "data.task=extractive_qa", f"model.path={model}"))[0]) == stays


def test_an_answer_without_the_teachers_calls_does_not_teach_to_skip_the_tools(check):
    training = check(
        [SUMS[0], SUMS[1] | {"tool_calls": []}], rewards("native"), f"tools.functions={tiny_agent.TOOLS}:echo"
    )
    assert texts(training) == [None, "71"] and list(training.without_oracle) == [NO_TOOL_CALLS]


def test_without_oracles_the_default_method_is_exactly_grpo(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "bare.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows()])
    settings = f"data.train_files={path}", rewards("spread")
    run = train(*settings)
    assert_same_weights(run, train(*settings, "algorithm=grpo"))
    assert series(run, "actor/rows") == [32] * 3 and min(series(run, "actor/grad_norm")) > 0


def test_groups_with_and_without_an_oracle_share_a_step(train, tmp_path, caplog):
    rows = [row if n % 2 else {"prompt": row["prompt"]} for n, row in enumerate(tiny.rows(4))]
    run = train(
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}", rewards("spread"), "trainer.steps=1"
    )
    assert "Oracles: 2 of 4 records have one" in caplog.text and series(run, "orarl/oracle_share") == [0.5]
    assert len((run.path / "rows_without_oracle.jsonl").read_text().splitlines()) == 2
    for group in groups(run):
        kept = [row for row in group["rows"] if row["kept"]]
        assert len(kept) == (4 if group["answer"] else 8)
        if not group["answer"]:
            scores = np.array([row["reward"] for row in kept])
            expected = (scores - scores.mean()) / scores.std(ddof=1)
            assert [row["advantage"] for row in kept] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "reward", "message"),
    [
        (CHATS, rewards("xml_sum"), "<answer> tags.*6 of 6.*'70'"),
        (SUMS, GSM8K_REWARDS, "nothing from xml_format.*'70' scores: overall 2.5, xml_correct 2, xml_format 0"),
        (SUMS, rewards("xml_parts"), "nothing from format"),
        (SUMS, rewards("xml_format"), "6 of 6 oracles earn nothing"),
        (SUMS, rewards("xml_or_raise"), "fails on 6 of 6 oracles.*IndexError"),
    ],
)
def test_labels_that_miss_the_rewards_format_are_refused_and_a_template_mends_them(check, rows, reward, message):
    with pytest.raises(InputError, match=f"{message}.*data.oracle_template"):
        check(rows, reward, "data.imitate_answers=true")
    template = "<reasoning>\n{{ why }}\n</reasoning>\n<answer>\n{{ answer }}\n</answer>\n"
    rows = [row | {"why": "Add."} for row in CHATS[:2]] + CHATS[2:]
    written = template.replace("{{ why }}", "Add.").replace("{{ answer }}", "71")
    assert texts(check(rows, reward, f"data.oracle_template='{template}'"))[1:3] == [written, None]


def test_a_penalty_that_oracles_do_not_incur_is_no_missed_reward(check):
    assert all(texts(check(WORDS, rewards("native", "repetition"))))


def test_an_oracle_must_earn_more_than_zero_or_the_least_that_is_set(check):
    training = check([*WORDS, {"prompt": "?", "answer": "a", "oracle": "b"}], rewards("native"))
    assert list(training.without_oracle) == [NO_REWARD]
    rows = [{"prompt": "?", "answer": "word " * n + "end"} for n in range(1, 9)]
    with pytest.raises(InputError, match="8 of 8.*data.min_oracle_reward"):
        check(rows, rewards("right_minus_length"))
    assert all(texts(check(rows, rewards("right_minus_length"), "data.min_oracle_reward=-9")))


def test_beside_a_task_only_the_tasks_score_judges_an_oracle(check):
    rows, task = [*WORDS, WORDS[0] | {"oracle": "dog"}], "data.task=extractive_qa"
    for other in ("[1,-9]", "[1,9]"):
        assert texts(check(rows, task, rewards("task", "constant"), f"reward.weights={other}"))[-2:] == ["a cat", None]


def test_an_oracle_with_a_negative_reward_is_still_pulled_toward_only_if_it_is_better():
    data, _ = compute_orarl_advantages(tiny.reward_batch([-2, -2.5], [-0.5, -0.7], oracle=-1))
    better, worse = tiny.advantages(data)[-2:]
    assert better > 0 == worse


def test_dropping_most_of_one_file_is_refused(check, tmp_path):
    good = tiny.write_jsonl(tmp_path / "good.jsonl", [{"prompt": "?", "answer": "A"}] * 20)
    with pytest.raises(InputError, match="(?s)Most records of .*rows.jsonl would be dropped, 6 of 6.*'70'"):
        check(SUMS, "data.task=video_qa", f"data.train_files=[{good},{tmp_path / 'rows.jsonl'}]")


BOX, POINTS = [100, 100, 500, 500], [[200, 200]] * 3


@pytest.mark.parametrize(
    ("task", "answer", "units"),
    [
        ("spatial_grounding", [0.1, 0.2, 0.5, 1], "0 to 1000"),
        ("spatial_grounding", [100, 200, 1280, 720], "0 to 1000"),
        ("temporal_grounding", [500, 1500], "lasts 1.9.*seconds"),
        ("temporal_grounding", [0, 48], "lasts 1.9.*seconds"),
        ("tracking", {"boxes": {"1": BOX, "1.5": BOX}}, "whole second"),
        ("tracking", {"boxes": {"1": BOX, "2": [1, 2]}}, "four numbers"),
        ("tracking", {"boxes": {"0": BOX, "30": BOX}}, "not in frames"),
        ("stvg", {"time": [0, 1], "boxes": {"0": BOX, "0.5": BOX}}, "whole second"),
        ("stvg", {"time": [0, 1], "boxes": [[0.1, 0.1, 0.5, 0.5]]}, "0 to 1000"),
        (
            "segmentation",
            {"time": 1, "boxes": BOX, "positive_points": POINTS, "negative_points": [[9, 1080]] * 3},
            "1000",
        ),
        ("temporal_grounding", [1, 2.6], None),
        ("tracking", {"boxes": {"1": [0, 0, 1000, 1000], "2.0": [0, 0, 0, 0]}}, None),
    ],
)
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_label_in_other_units_is_refused(check, tmp_path, task, answer, units, split):
    tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    path = tiny.write_jsonl(
        tmp_path / "x.jsonl", [{"prompt": "?", "answer": answer, "task": task, "video": "clip.mp4"}]
    )
    rows = [{"prompt": "?", "answer": "A", "task": "video_qa"}]
    settings = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'smolvlm')}", f"data.{split}_files={path}"
    settings += ("rollout.max_new_tokens=200",)
    if units is None:
        assert all(texts(check(rows, *settings)))
    else:
        with pytest.raises(InputError, match=f"x.jsonl line 1: .*{units}"):
            check(rows, *settings)


def test_text_that_spells_a_control_token_stays_text(check, bytes_model, tmp_path):
    tokenizer, text = AutoTokenizer.from_pretrained(bytes_model), "use <eot><start> here"
    (tmp_path / "prompt.jinja").write_text("{{ content }}<eot>")
    rows = [{"prompt": prompt, "answer": text} for prompt in ("plain", text, [{"role": "user", "content": text}])]
    plain, *others = check(rows, rewards("native")).examples
    for example in others:
        assert tokenizer.decode(example.prompt.ids) == tokenizer.decode(plain.prompt.ids).replace("plain", text)
        assert (example.prompt.ids == tiny.EOT).sum() == (example.oracle.ids == tiny.EOT).sum() == 1
        assert example.oracle.text == tokenizer.decode(example.oracle.ids, skip_special_tokens=True) == text
    own = check(rows, rewards("native"), f"data.format_prompt={tmp_path / 'prompt.jinja'}").examples[1]
    assert (own.prompt.ids == tiny.EOT).sum() == 2  # a template's own stays a control token


def test_media_tokens_in_a_question_stay_text_beside_real_media(check, tmp_path):
    tiny_vision.write_rows(tmp_path)
    model = tiny_vision.save_model(tmp_path / "model", "qwen3_vl")
    rows = [{"prompt": f"<image>{more}?", "answer": "an image", "image": "a.png"} for more in ("", "<|image_pad|>")]
    plain, spelled = (example.prompt.ids for example in check(rows, rewards("native"), f"model.path={model}").examples)
    assert (plain == 0).sum() == (spelled == 0).sum() and len(spelled) == len(plain) + len("<|image_pad|>")


def test_escaped_text_is_tokenised_as_the_real_tokenizer_would_without_that_token():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    codec, text = TextCodec(tokenizer), "use <filename> here, not <|im_end|>!"
    (ids,) = codec.encode([f"<|im_start|>{codec.escape(text)}<|im_end|>\n"])
    assert ids.tolist() == [1, *tokenizer.encode(text, split_special_tokens=True), 2, *tokenizer.encode("\n")]
    assert codec.decode(ids) == text + "\n"


def test_an_oracle_is_scored_from_its_own_ids(check, model_dir):
    rows = [{"prompt": "say", "answer": answer} for answer in ("red", "red", "purple")]  # which this model cannot write
    assert texts(check(rows, rewards("native"), f"model.path={model_dir}")) == ["red", "red", None]


def test_a_tokenizer_call_holds_a_bounded_amount_of_text(bytes_model, monkeypatch):
    codec, sizes = ModelFiles(str(bytes_model), load_config().model).codec, []
    tokenizer = codec.tokenizer
    monkeypatch.setattr(
        codec, "tokenizer", lambda batch, **kw: sizes.append(len("".join(batch))) or tokenizer(batch, **kw)
    )
    assert [len(ids) for ids in codec.encode(["x" * 200_000] * 5)] == [200_000] * 5 and max(sizes) <= 500_000


@pytest.mark.parametrize("method", ["orarl", "grpo", "sft"])
def test_an_unset_limit_covers_the_labels(check, method):
    check([*SUMS, {"prompt": "?", "answer": "x" * 60}], "data.task=extractive_qa", f"algorithm={method}")
    assert check.config.rollout.max_new_tokens == 61


def test_labels_past_a_set_limit_are_no_oracles_and_most_of_them_are_refused(check):
    long, settings = {"prompt": "?", "answer": "x" * 60}, ("data.task=extractive_qa", "rollout.max_new_tokens=6")
    assert texts(check([SUMS[0], long], *settings)) == ["70", None]
    with pytest.raises(InputError, match="2 of 3 labels are longer than rollout.max_new_tokens=6.*61 tokens"):
        check([SUMS[0], long, long], *settings)


def test_an_empty_question_and_a_token_without_an_embedding_are_refused(check, tmp_path):
    with pytest.raises(InputError, match="line 7: the user's message is empty"):
        check([*SUMS, {"prompt": [SYSTEM, {"role": "user", "content": " "}], "answer": "1"}], rewards("native"))
    tokenizer = AutoTokenizer.from_pretrained(model := tiny_agent.save_model(tmp_path / "model"))
    tokenizer.add_tokens(["<unit>"])
    tokenizer.save_pretrained(model)
    for row in ({"prompt": "<unit>"}, {"answer": "<unit>"}):
        with pytest.raises(InputError, match="line 7 needs the token '<unit>'.*resize_token_embeddings"):
            check([*SUMS, SUMS[0] | row], rewards("native"), f"model.path={model}")


def test_an_unset_rate_follows_the_model_and_is_printed(check, train, caplog, tmp_path, bytes_model):
    assert [default_lr(size, False, False) for size in (10**4, 135e6, 4.0e9, 9.4e9)] == [3e-5, 3e-5, 2e-6, 1e-6]
    assert (default_lr(4.0e9, True, False), default_lr(4.0e9, False, True)) == (2e-5, 2e-5)
    large = tiny_agent.save_model(tmp_path / "large")
    shape = {"hidden_size": 2560, "intermediate_size": 13000, "num_hidden_layers": 40}
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | shape))
    check(WORDS, rewards("native"), f"model.path={large}")
    assert check.config.actor.lr == 2e-6
    assert series(train("actor.lr=null", "model.lora_rank=2", "trainer.steps=1"), "actor/lr") == [3e-4]
    assert "The learning rate is 0.0003" in caplog.text


def test_importance_weights_are_on_where_the_sampler_can_differ(train):
    for settings, on in [
        ([], False),
        (["model.dtype=bfloat16"], True),
        (["model.dtype=bfloat16", "actor.importance_cap=0"], False),
    ]:
        assert bool(series(train("trainer.steps=1", *settings), "rollout/importance_weight")) == on


def test_the_default_datas_limit_covers_its_labels_in_any_tokenizer(bytes_model):
    with build.planned(load_config([f"model.path={bytes_model}", "reward.processes=0", "sampler.end=13"])) as plan:
        longest = max(len(example.oracle.ids) for example in plan.training.examples)
        assert plan.config.rollout.max_new_tokens >= longest > 20
