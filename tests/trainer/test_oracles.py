"""What becomes an oracle, and what is refused because it would teach the wrong thing."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from orarl.algorithm import compute_orarl_advantages
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.text import TextCodec
from orarl.runtime import refusals
from orarl.trainer.build import prepare_run
from orarl.trainer.dataset.oracle_checks import DRY_RUN_RECORDS, CheckMode, OracleChecker
from orarl.trainer.dataset.training_set import BARE_LABEL, NO_REWARD, NO_TOOL_CALLS, Problem
from orarl.trainer.run.settings import load_config
from orarl.trainer.schedule import default_lr, default_sft_lr
from orarl.workers.rewards.pool import RewardPool
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import assert_same_weights, groups, rewards, series

SYSTEM = {"role": "system", "content": "Reply as <reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"}
SUMS = [{"prompt": f"What is {term} + 30?", "answer": str(term + 30)} for term in range(40, 46)]
CHATS = [row | {"prompt": [SYSTEM, {"role": "user", "content": row["prompt"]}]} for row in SUMS]
ANIMALS = [{"prompt": f"Name animal {index}.", "answer": "a cat"} for index in range(6)]
LONG_LABEL = {"prompt": "?", "answer": "x" * 60}
THINKING = "+data.chat_template_kwargs.enable_thinking=true"
BOX = [100, 100, 500, 500]
POINTS = [[200, 200]] * 3


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    """A model whose tokenizer can spell any text."""
    return tiny_agent.save_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture
def prepare(bytes_model, tmp_path):
    """Return a function that makes every check of a run on some rows, and returns the prepared run."""

    def prepare_rows(rows, *overrides):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        config = load_config(
            [f"model.path={bytes_model}", f"data.train_files={path}", "reward.processes=0", *overrides]
        )
        with prepare_run(config) as prepared:
            return prepared

    return prepare_rows


@pytest.fixture
def scored_texts(monkeypatch):
    """Collect the text of each response that any reward is given."""
    texts = []
    score = RewardPool.score

    def note_and_score(pool, responses, *args, **kwargs):
        texts.extend(response.text for response in responses)
        return score(pool, responses, *args, **kwargs)

    monkeypatch.setattr(RewardPool, "score", note_and_score)
    return texts


def oracle_texts(prepared):
    return [example.oracle.text if example.oracle else None for example in prepared.training.examples]


def test_a_final_answer_is_no_oracle_for_maths_and_a_worked_one_is(prepare):
    matrix = r"\begin{pmatrix}" + " 1 & 2 \\\\" * 9 + r"\end{pmatrix}"
    rows = [{"prompt": "?", "answer": label} for label in ("7", "#### 7", r"The answer is $\boxed{7}$.", matrix)]
    rows.append({"prompt": "?", "answer": "3 + 4 = 7\n#### 7"})
    rows.append({"prompt": "?", "answer": "7", "oracle": r"\boxed{7}"})
    prepared = prepare(rows, "data.task=math")
    assert oracle_texts(prepared) == [None] * 4 + ["3 + 4 = 7\n\\boxed{7}", r"\boxed{7}"]
    assert list(prepared.training.without_oracle) == [BARE_LABEL]
    assert "2 of 6" in prepared.training.report()


def test_supervised_training_imitates_a_final_answer(prepare):
    assert all(oracle_texts(prepare(SUMS, "data.task=math", "algorithm=sft")))


@pytest.mark.parametrize(
    ("change", "overrides", "is_oracle"),
    [
        ({}, [rewards("last_number"), "data.imitate_answers=false"], False),
        ({}, [rewards("native"), "data.imitate_answers=true"], True),
        ({}, ["data.task=math", "data.imitate_answers=true"], True),
        ({}, [rewards("native"), "rollout.max_new_tokens=8"], True),
        ({"answer": "40 + 30 = 70\n70"}, [rewards("last_number")], True),
        ({"answer": "Restart it twice."}, [rewards("constant")], True),
        ({"answer": {"age": 7}}, [rewards("constant")], True),
        ({"answer": "Wait. " * 20}, [rewards("constant"), THINKING], False),
        ({}, ["data.task=extractive_qa"], True),
        ({}, ["data.task=extractive_qa", THINKING], False),
        ({"answer": "B"}, ["data.task=video_qa"], True),
        ({"answer": [1, 2]}, ["data.task=temporal_grounding"], True),
        ({"answer": [1, 2], "prompt": "Think in <think></think> tags."}, ["data.task=temporal_grounding"], False),
    ],
)
def test_a_bare_label_is_an_oracle_unless_the_response_should_reason(prepare, change, overrides, is_oracle):
    prepared = prepare([row | change for row in SUMS], *overrides)
    assert [bool(text) for text in oracle_texts(prepared)] == [is_oracle] * 6


@pytest.mark.parametrize("label", ["70", "B", "#### 70", r"\boxed{\frac{1}{2}}", "The answer is 70.", "3x + 2"])
def test_bare_values_under_a_users_reward_are_refused_with_the_setting_for_each_reading(prepare, label):
    with pytest.raises(InputError, match="data.imitate_answers=false.*data.imitate_answers=true"):
        prepare([row | {"answer": label} for row in SUMS], rewards("constant"))


def test_a_number_among_texts_is_a_whole_response(prepare):
    assert all(oracle_texts(prepare([*ANIMALS, SUMS[0]], rewards("constant"))))


def test_numbers_beside_a_worked_solution_are_final_answers(prepare):
    worked = {"prompt": "?", "answer": "3 + 4 = 7\n7"}
    assert oracle_texts(prepare([worked, *SUMS], rewards("constant"))) == [worked["answer"]] + [None] * 6


def test_each_source_may_say_what_its_labels_are(prepare, tmp_path):
    ratings = tiny.write_jsonl(tmp_path / "ratings.jsonl", SUMS[:1])
    sources = f"[{{path:{ratings},imitate_answers:true}},{{path:{tmp_path / 'rows.jsonl'},imitate_answers:false}}]"
    prepared = prepare(SUMS[:2], rewards("constant"), f"data.train_files={sources}")
    assert oracle_texts(prepared) == ["70", None, None]


@pytest.mark.parametrize("earlier_folder", ["", "/moved"])
def test_a_resumed_run_of_an_earlier_release_keeps_the_oracles_that_it_had(prepare, tmp_path, earlier_folder):
    prepared = prepare(SUMS, rewards("nothing"), "data.imitate_answers=true", "data.min_oracle_reward=null")
    examples = prepared.training.examples
    entry = {"reason": BARE_LABEL, "row": f"{earlier_folder}{examples[2].record.where}: '72'"}
    tiny.write_jsonl(tmp_path / "rows_without_oracle.jsonl", [entry])
    # With the default settings, checking these labels again would refuse the run.
    builder = prepared.builder
    start = CheckMode(recorded_in=tmp_path)
    checker = OracleChecker(load_config().data, builder.writer, builder.rewards, samples=True, start=start)
    with refusals.waiving(True) as refused:
        problems = checker.check_training_set(examples, skip=(), max_new_tokens=None)
    assert problems == {2: Problem(BARE_LABEL, "'72'")}
    assert not refused


def test_a_start_shows_a_users_reward_each_oracle_once_and_says_so(prepare, scored_texts, caplog):
    rows = [{"prompt": "?", "answer": f"the one that is called {index}"} for index in range(64)]
    prepare(rows, rewards("native"))
    assert scored_texts == [row["answer"] for row in rows]
    assert "64 oracles" in caplog.text


def test_a_dry_run_tries_a_few_oracles(prepare, scored_texts):
    prepared = prepare(ANIMALS * 10, rewards("native"), "trainer.dry_run=true")
    assert all(oracle_texts(prepared))
    assert len(scored_texts) == DRY_RUN_RECORDS


@pytest.mark.parametrize("overrides", [["data.task=extractive_qa"], [rewards("native"), "data.min_oracle_reward=null"]])
def test_no_oracle_is_scored_where_that_could_change_nothing(prepare, scored_texts, overrides):
    assert all(oracle_texts(prepare(ANIMALS, *overrides)))
    assert scored_texts == []


def test_supervised_training_without_validation_needs_no_task(prepare):
    chats = [{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}] * 2
    assert oracle_texts(prepare(chats, "algorithm=sft")) == ["Hello."] * 2
    assert oracle_texts(prepare(ANIMALS, "algorithm=sft")) == ["a cat"] * 6


def test_auto_without_any_oracle_has_the_rate_and_the_reference_of_grpo(prepare):
    overrides = ["data.task=math", "model.lora_rank=2", "reference.kl_loss_coef=0.1"]
    auto = prepare(SUMS, *overrides, "algorithm=auto")
    grpo = prepare(SUMS, *overrides, "algorithm=grpo")
    assert auto.config.actor.lr == grpo.config.actor.lr
    assert auto.worker_config().frozen == grpo.worker_config().frozen


@pytest.mark.parametrize(("opening", "is_oracle"), [("<think>", False), ("<think>\n\n</think>", True)])
def test_a_template_that_opens_a_thought_expects_one(prepare, tmp_path, opening, is_oracle):
    model = tiny_agent.save_model(tmp_path / "model", template=tiny_agent.TEMPLATE + opening)
    prepared = prepare(SUMS, "data.task=extractive_qa", f"model.path={model}")
    assert bool(oracle_texts(prepared)[0]) == is_oracle


def test_an_answer_without_the_teachers_calls_does_not_teach_to_skip_the_tools(prepare):
    rows = [SUMS[0], SUMS[1] | {"tool_calls": []}]
    prepared = prepare(rows, rewards("native"), f"tools.functions={tiny_agent.TOOLS}:echo")
    assert oracle_texts(prepared) == [None, "71"]
    assert list(prepared.training.without_oracle) == [NO_TOOL_CALLS]


def test_without_oracles_the_default_method_is_exactly_grpo(train, tmp_path):
    path = tiny.write_jsonl(tmp_path / "bare.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows()])
    overrides = [f"data.train_files={path}", rewards("spread")]
    run = train(*overrides)
    assert_same_weights(run, train(*overrides, "algorithm=grpo"))
    assert series(run, "actor/rows") == [32] * 3
    assert min(series(run, "actor/grad_norm")) > 0


def test_groups_with_and_without_an_oracle_share_a_step(train, tmp_path, caplog):
    rows = [row if index % 2 else {"prompt": row["prompt"]} for index, row in enumerate(tiny.rows(4))]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    run = train(f"data.train_files={path}", rewards("spread"), "trainer.steps=1")
    assert "2 of 4" in caplog.text
    assert series(run, "orarl/oracle_share") == [0.5]
    assert len((run.path / "rows_without_oracle.jsonl").read_text().splitlines()) == 2
    for group in groups(run):
        kept = [row for row in group["rows"] if row["kept"]]
        if group["answer"]:
            assert len(kept) == 4
            continue
        scores = np.array([row["reward"] for row in kept])
        grpo_advantages = (scores - scores.mean()) / scores.std(ddof=1)
        assert len(kept) == 8
        assert [row["advantage"] for row in kept] == pytest.approx(grpo_advantages, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "reward", "evidence"),
    [
        (CHATS, rewards("xml_sum"), "<answer>.*6 of 6.*'70'"),
        (SUMS, rewards("xml_correct", "xml_format", "xml_integer"), "'70'.*overall 2.5, xml_correct 2, xml_format 0"),
        (SUMS, rewards("xml_parts"), "'70'.*format 0"),
        (SUMS, rewards("xml_format"), "6 of 6.*data.min_oracle_reward"),
        (SUMS, rewards("xml_or_raise"), "6 of 6.*IndexError"),
    ],
)
def test_labels_that_miss_the_rewards_format_are_refused_and_a_template_mends_them(prepare, rows, reward, evidence):
    with pytest.raises(InputError, match=f"{evidence}.*data.oracle_template"):
        prepare(rows, reward, "data.imitate_answers=true")

    template = "<reasoning>\n{{ why }}\n</reasoning>\n<answer>\n{{ answer }}\n</answer>\n"
    some_with_reasons = [row | {"why": "Add."} for row in CHATS[:2]] + CHATS[2:]
    texts = oracle_texts(prepare(some_with_reasons, reward, f"data.oracle_template='{template}'"))
    assert texts[1] == "<reasoning>\nAdd.\n</reasoning>\n<answer>\n71\n</answer>\n"
    assert texts[2] is None


def test_a_penalty_that_oracles_do_not_incur_is_no_missed_reward(prepare):
    assert all(oracle_texts(prepare(ANIMALS, rewards("native", "repetition"))))


def test_an_oracle_that_earns_nothing_is_left_out(prepare):
    prepared = prepare([*ANIMALS, {"prompt": "?", "answer": "a", "oracle": "b"}], rewards("native"))
    assert list(prepared.training.without_oracle) == [NO_REWARD]


def test_oracles_with_negative_rewards_need_a_minimum_to_be_set(prepare):
    rows = [{"prompt": "?", "answer": "word " * count + "end"} for count in range(1, 9)]
    with pytest.raises(InputError, match="8 of 8.*data.min_oracle_reward"):
        prepare(rows, rewards("right_minus_length"))
    assert all(oracle_texts(prepare(rows, rewards("right_minus_length"), "data.min_oracle_reward=-9")))


@pytest.mark.parametrize("weights", ["[1,-9]", "[1,9]"])
def test_beside_a_task_only_the_tasks_score_judges_an_oracle(prepare, weights):
    rows = [*ANIMALS, ANIMALS[0] | {"oracle": "dog"}]
    prepared = prepare(rows, "data.task=extractive_qa", rewards("task", "constant"), f"reward.weights={weights}")
    assert oracle_texts(prepared)[-2:] == ["a cat", None]


def test_an_oracle_with_a_negative_reward_is_still_pulled_toward_only_if_it_is_better():
    batch, _ = compute_orarl_advantages(tiny.reward_batch([-2, -2.5], [-0.5, -0.7], oracle=-1))
    better, worse = tiny.advantages(batch)[-2:]
    assert better > 0
    assert worse == 0


def test_dropping_most_of_one_file_is_refused(prepare, tmp_path):
    good = tiny.write_jsonl(tmp_path / "good.jsonl", [{"prompt": "?", "answer": "A"}] * 20)
    with pytest.raises(InputError, match="(?s)rows.jsonl.*6 of 6.*'70'"):
        prepare(SUMS, "data.task=video_qa", f"data.train_files=[{good},{tmp_path / 'rows.jsonl'}]")


@pytest.fixture(scope="module")
def video_model(tmp_path_factory):
    return tiny_vision.save_model(tmp_path_factory.mktemp("video") / "model", "smolvlm")


@pytest.fixture(params=["train", "val"])
def prepare_with_clip(request, prepare, video_model, tmp_path):
    """Return a function that prepares a run with one record about a clip of 1.9 seconds, in either split."""
    tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)

    def prepare_clip(task, label):
        row = {"prompt": "?", "answer": label, "task": task, "video": "clip.mp4"}
        return prepare(
            [{"prompt": "?", "answer": "A", "task": "video_qa"}],
            f"model.path={video_model}",
            f"data.{request.param}_files={tiny.write_jsonl(tmp_path / 'x.jsonl', [row])}",
            "rollout.max_new_tokens=200",
        )

    return prepare_clip


@pytest.mark.parametrize(
    ("task", "label", "evidence"),
    [
        ("spatial_grounding", [0.1, 0.2, 0.5, 1], "0.1 to 1.*1000"),
        ("spatial_grounding", [100, 200, 1280, 720], "100 to 1280.*1000"),
        ("temporal_grounding", [500, 1500], "500 to 1500.*1.9"),
        ("temporal_grounding", [0, 48], "0 to 48.*1.9"),
        ("tracking", {"boxes": {"1": BOX, "1.5": BOX}}, "'1.5'"),
        ("tracking", {"boxes": {"1": BOX, "2": [1, 2]}}, r"\[1, 2\].*'2'"),
        ("tracking", {"boxes": {"0": BOX, "30": BOX}}, "0 to 30.*1.9"),
        ("stvg", {"time": [0, 1], "boxes": {"0": BOX, "0.5": BOX}}, "'0.5'"),
        ("stvg", {"time": [0, 1], "boxes": [[0.1, 0.1, 0.5, 0.5]]}, "0.1 to 0.5.*1000"),
        (
            "segmentation",
            {"time": 1, "boxes": BOX, "positive_points": POINTS, "negative_points": [[9, 1080]] * 3},
            "9 to 1080.*1000",
        ),
    ],
)
def test_a_label_in_other_units_is_refused(prepare_with_clip, task, label, evidence):
    with pytest.raises(InputError, match=f"x.jsonl line 1: .*{evidence}"):
        prepare_with_clip(task, label)


@pytest.mark.parametrize(
    ("task", "label"),
    [("temporal_grounding", [1, 2.6]), ("tracking", {"boxes": {"1": [0, 0, 1000, 1000], "2.0": [0, 0, 0, 0]}})],
)
def test_a_label_at_the_edge_of_its_units_is_accepted(prepare_with_clip, task, label):
    assert all(oracle_texts(prepare_with_clip(task, label)))


def test_text_that_spells_a_control_token_stays_text(prepare, bytes_model):
    tokenizer = AutoTokenizer.from_pretrained(bytes_model)
    text = "use <eot><start> here"
    rows = [{"prompt": prompt, "answer": text} for prompt in ("plain", text, [{"role": "user", "content": text}])]
    plain, *others = prepare(rows, rewards("native")).training.examples
    for example in others:
        assert tokenizer.decode(example.prompt.ids) == tokenizer.decode(plain.prompt.ids).replace("plain", text)
        assert (example.prompt.ids == tiny.EOT).sum() == 1
        assert (example.oracle.ids == tiny.EOT).sum() == 1
        assert example.oracle.text == text
        assert tokenizer.decode(example.oracle.ids, skip_special_tokens=True) == text


def test_a_control_token_in_a_prompt_template_stays_one(prepare, tmp_path):
    template = tmp_path / "prompt.jinja"
    template.write_text("{{ content }}<eot>")
    rows = [{"prompt": "use <eot><start> here", "answer": "a cat"}]
    (example,) = prepare(rows, rewards("native"), f"data.format_prompt={template}").training.examples
    assert (example.prompt.ids == tiny.EOT).sum() == 2  # The other ends the user's turn.


def test_media_tokens_in_a_question_stay_text_beside_real_media(prepare, tmp_path):
    tiny_vision.write_rows(tmp_path)
    model = tiny_vision.save_model(tmp_path / "model", "qwen3_vl")
    image_token_id = 0
    rows = [
        {"prompt": prompt, "answer": "an image", "image": "a.png"} for prompt in ("<image>?", "<image><|image_pad|>?")
    ]
    examples = prepare(rows, rewards("native"), f"model.path={model}").training.examples
    plain, spelled = (example.prompt.ids for example in examples)
    assert (spelled == image_token_id).sum() == (plain == image_token_id).sum()
    assert len(spelled) == len(plain) + len("<|image_pad|>")


def test_escaped_text_is_tokenised_as_the_real_tokenizer_would_without_that_token():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    start_id, end_id = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    codec = TextCodec(tokenizer)
    text = "use <filename> here, not <|im_end|>!"
    (ids,) = codec.encode([f"<|im_start|>{codec.escape(text)}<|im_end|>\n"])
    text_ids = tokenizer.encode(text, split_special_tokens=True)
    assert ids.tolist() == [start_id, *text_ids, end_id, *tokenizer.encode("\n")]
    assert codec.decode(ids) == text + "\n"


def test_an_oracle_is_scored_from_its_own_ids(prepare, model_dir):
    # This model's vocabulary lacks "purple".
    rows = [{"prompt": "say", "answer": label} for label in ("red", "red", "purple")]
    assert oracle_texts(prepare(rows, rewards("native"), f"model.path={model_dir}")) == ["red", "red", None]


def test_a_tokenizer_call_holds_a_bounded_amount_of_text(bytes_model, monkeypatch):
    codec = ModelFiles(str(bytes_model), load_config().model).codec
    tokenizer = codec.tokenizer
    call_sizes = []

    def measure_and_tokenise(texts, **kwargs):
        call_sizes.append(sum(map(len, texts)))
        return tokenizer(texts, **kwargs)

    monkeypatch.setattr(codec, "tokenizer", measure_and_tokenise)
    assert [len(ids) for ids in codec.encode(["x" * 200_000] * 5)] == [200_000] * 5
    assert max(call_sizes) <= 500_000


@pytest.mark.parametrize("method", ["orarl", "grpo", "sft"])
def test_an_unset_limit_covers_the_labels(prepare, method):
    prepared = prepare([*SUMS, LONG_LABEL], "data.task=extractive_qa", f"algorithm={method}")
    assert prepared.config.rollout.max_new_tokens == 61


def test_the_default_datas_limit_covers_its_labels_in_any_tokenizer(bytes_model):
    with prepare_run(load_config([f"model.path={bytes_model}", "reward.processes=0", "sampler.end=13"])) as prepared:
        longest = max(len(example.oracle.ids) for example in prepared.training.examples)
    assert longest > 20
    assert prepared.config.rollout.max_new_tokens >= longest


def test_a_label_past_a_set_limit_is_no_oracle(prepare):
    prepared = prepare([SUMS[0], LONG_LABEL], "data.task=extractive_qa", "rollout.max_new_tokens=6")
    assert oracle_texts(prepared) == ["70", None]


def test_a_limit_that_most_labels_pass_is_refused(prepare):
    with pytest.raises(InputError, match="2 of 3.*rollout.max_new_tokens=6.*61"):
        prepare([SUMS[0], LONG_LABEL, LONG_LABEL], "data.task=extractive_qa", "rollout.max_new_tokens=6")


def test_an_empty_question_is_refused(prepare):
    empty = {"prompt": [SYSTEM, {"role": "user", "content": " "}], "answer": "1"}
    with pytest.raises(InputError, match="rows.jsonl line 7.*empty"):
        prepare([*SUMS, empty], rewards("native"))


@pytest.mark.parametrize("column", ["prompt", "answer"])
def test_a_token_without_an_embedding_is_refused(prepare, tmp_path, column):
    model = tiny_agent.save_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<unit>"])
    tokenizer.save_pretrained(model)
    with pytest.raises(InputError, match="rows.jsonl line 7.*'<unit>'.*resize_token_embeddings"):
        prepare([*SUMS, SUMS[0] | {column: "<unit>"}], rewards("native"), f"model.path={model}")


@pytest.mark.parametrize(
    ("parameters", "lora", "supervised", "expected"),
    [
        (10**4, False, False, 3e-5),
        (135e6, False, False, 3e-5),
        (4.0e9, False, False, 2e-6),
        (9.4e9, False, False, 1e-6),
        (4.0e9, True, False, 2e-5),
        (4.0e9, False, True, 2e-5),
    ],
)
def test_the_default_rate_falls_with_the_models_size(parameters, lora, supervised, expected):
    assert (default_sft_lr if supervised else default_lr)(parameters, lora) == expected


@pytest.mark.parametrize(
    ("parameters", "lora", "labels", "expected"),
    [
        (135e6, False, 8, 3e-5),
        (135e6, False, 500, 1e-4),
        (135e6, False, 10**6, 3e-4),
        (135e6, True, 10**6, 1e-3),
        (4.0e9, False, 10**6, 2e-5),
    ],
)
def test_sfts_rate_grows_with_the_labels_as_far_as_the_models_size_allows(parameters, lora, labels, expected):
    assert default_sft_lr(parameters, lora, labels) == expected


def test_an_unset_rate_follows_the_models_config(prepare, tmp_path):
    model = tiny_agent.save_model(tmp_path / "large")
    config_file = model / "config.json"
    four_billion = {"hidden_size": 2560, "intermediate_size": 13000, "num_hidden_layers": 40}
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | four_billion))
    assert prepare(ANIMALS, rewards("native"), f"model.path={model}").config.actor.lr == 2e-6


def test_an_unset_rate_is_used_and_printed(train, caplog):
    run = train("actor.lr=null", "model.lora_rank=2", "trainer.steps=1")
    assert series(run, "actor/lr") == [3e-4]
    assert "0.0003" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "is_on"),
    [([], False), (["model.dtype=bfloat16"], True), (["model.dtype=bfloat16", "actor.importance_cap=0"], False)],
)
def test_importance_weights_are_on_where_the_sampler_can_differ(train, overrides, is_on):
    run = train("trainer.steps=1", *overrides)
    assert bool(series(run, "rollout/importance_weight")) == is_on
