"""Each vision family against its own processor and top-level forward, with video, image and text rows in one batch."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor

from orarl.data.media.frames import decode
from orarl.errors import InputError, RunError
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.models.vision import metadata
from orarl.prompts.builder import PromptBuilder
from orarl.serving import model_inputs
from orarl.trainer.inputs import read_split
from orarl.trainer.run.settings import load_config
from orarl.types import Media, Prompt
from orarl.workers.actor import Actor
from orarl.workers.model import vision
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.model.vision import MediaStore, Vision
from orarl.workers.rollout.interface import Request
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import ROOT, assert_same_training, assert_same_weights, make_worker, responses, series, weights

N_MEDIA = 4  # the distinct images and videos in `tiny_vision.write_rows`


@pytest.fixture(scope="module")
def model_folders(tmp_path_factory):
    return {kind: tiny_vision.save_model(tmp_path_factory.mktemp(kind), kind) for kind in tiny_vision.KINDS}


@pytest.fixture
def settings_for(model_folders, tmp_path):
    """A function that writes the records anew, and returns the settings to train a kind of model on them."""

    def make_settings(kind):
        rows = tiny_vision.write_rows(tmp_path)
        return [
            f"model.path={model_folders[kind]}",
            f"data.train_files={rows}",
            f"data.val_files={rows}",
            f"reward.function={ROOT}/tests/user_rewards.py:spread",
            "actor.lr=1e-3",
        ]

    return make_settings


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_stock_processor(files, text, media):
    """Return the inputs that the model's own processor makes of a prompt."""
    options = {}
    if media:
        options |= files.vision.processor_options
    if media and media[0].kind == "video":
        options["videos"] = [[decode(item) for item in media]]
        options["video_metadata"] = [metadata(item) for item in media]
        options["do_sample_frames"] = False
    elif media:
        options["images"] = [decode(item)[0] for item in media]
    return files.vision.processor(text=[text], return_tensors="pt", **options)


def append_response(inputs, response):
    """Return a copy of a processor's inputs in which the response follows the prompt."""
    suffixes = {
        "input_ids": response,
        "attention_mask": torch.ones_like(response),
        "mm_token_type_ids": torch.zeros_like(response),
    }
    row = dict(inputs)
    for name, suffix in suffixes.items():
        if name in row:
            row[name] = torch.cat([row[name], suffix[None].to(row[name])], dim=1)
    return row


def score_with_stock_model(stock_model, worker, inputs, group):
    """Return the log-probs of each of a group's responses, from the model's top-level forward."""
    log_probs = []
    for response in map(torch.tensor, group.responses):
        row = append_response(inputs, response)
        stock_model.base_model.rope_deltas = None
        if stock_model.config.model_type == "qwen2_5_vl" and "video_grid_thw" in row:
            # The stock rule has lost the video's timing. Ours has its own test below.
            segment = worker.weights.policy.vision.make_segment(group.prompt)
            row["position_ids"] = segment.position_ids(row["input_ids"].shape[1])[:, None]
        logits = stock_model(**row, use_cache=False).logits[0, -len(response) - 1 : -1]
        log_probs.append(worker.distribution.log_softmax(logits).gather(1, response[:, None])[:, 0])
    return torch.cat(log_probs)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_ids_log_probs_and_gradients_are_the_stock_models(base, settings_for, kind, train_vision):
    if kind.startswith("qwen3") and transformers.__version__.startswith("5.20."):
        pytest.skip("this release's processor puts a second pair of brackets around a video")
    config = load_config(
        [*base, *settings_for(kind), f"model.train_vision={train_vision}", "actor.gradient_checkpointing=true"]
    )
    files = ModelFiles(config.model.path, config.model)
    records = read_split(config, "train")
    builder = PromptBuilder(files, config.data)
    prompts = builder.build(records, config.media)
    worker = make_worker(config)
    assert worker.weights.policy.shares_prefix

    requests = []
    for index, prompt in enumerate(prompts):
        requests += [Request(prompt, (index, 0)), Request(prompt, (index, 1))]
    completions = worker.rollout.generate(requests, 5)
    groups = []
    for index, prompt in enumerate(prompts):
        groups.append(ResponseGroup(prompt, [completions[2 * index].ids, completions[2 * index + 1].ids]))
    log_probs = worker.weights.policy.score(groups, worker.distribution).log_probs
    rollout_log_probs = [value for completion in completions for value in completion.log_probs]
    assert rollout_log_probs == pytest.approx(log_probs.tolist(), abs=1e-4)

    stock_model = AutoModelForImageTextToText.from_pretrained(files.folder)
    stock_parts = []
    for record, group in zip(records, groups, strict=True):
        inputs = run_stock_processor(files, builder.render(record), group.prompt.media)
        assert inputs["input_ids"][0].tolist() == group.prompt.ids.tolist()
        stock_parts.append(score_with_stock_model(stock_model, worker, inputs, group))
    stock_log_probs = torch.cat(stock_parts)
    torch.testing.assert_close(log_probs, stock_log_probs, atol=1e-4, rtol=0)

    advantages = torch.linspace(-1, 1, len(log_probs))
    (log_probs * advantages).mean().backward()
    (stock_log_probs * advantages).mean().backward()
    gradients = {name: parameter.grad for name, parameter in worker.weights.trainable.items()}
    stock_gradients = {name: stock_model.get_parameter(name).grad for name in gradients}
    assert any("vis" in name for name in gradients) == train_vision
    torch.testing.assert_close(gradients, stock_gradients, atol=2e-5, rtol=1e-3)


def test_qwen2_5_keeps_fractions_of_a_second_and_goes_on_after_the_clips_last_position(model_folders):
    files = ModelFiles(str(model_folders["qwen2_5_vl"]), ModelConfig())
    # A pair of frames lasts 0.75 s, and a second has 2 positions.
    clip = Media("video", "", size=(28, 56), times=tuple(np.arange(8) * 0.375), duration=3)
    prompt = Prompt(np.array([9, *[1] * 8, 9, 9]), (clip,))
    times, rows, columns = files.vision.positions(files.config, prompt).tolist()
    assert times == [0, 1, 1, 2, 2, 4, 4, 5, 5, 6, 7]
    assert rows == [0, *[1] * 8, 6, 7]
    assert columns == [0, *[1, 2] * 4, 6, 7]


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_whole_runs_agree_with_the_padded_path_and_export_their_processor(train, settings_for, kind):
    settings = [
        *settings_for(kind),
        "model.lora_rank=2",
        "reference.kl_loss_coef=0.1",
        "trainer.steps=2",
        "rollout.n=4",
    ]
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false", "media.feature_cache_gb=0"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4

    exported = run.path / "model"
    assert AutoProcessor.from_pretrained(exported).chat_template
    _, report = AutoModelForImageTextToText.from_pretrained(exported, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert not any("lora" in name for name in weights(run))
    assert json.loads((exported / "orarl.json").read_text())["media"]["max_frames"] == 128


@pytest.mark.parametrize(("cache_gb", "n_encodings", "n_cached"), [(1, N_MEDIA, N_MEDIA), (0, 3 * N_MEDIA, 0)])
def test_media_is_encoded_once_per_draw_and_cached_within_budget(
    train, settings_for, monkeypatch, cache_gb, n_encodings, n_cached
):
    decoded = []
    encoded = []
    stores = set()
    encode = Vision._encode

    def recording_decode(media):
        decoded.append(media)
        return decode(media)

    def recording_encode(self, media):
        encoded.append(media)
        stores.add(self.store)
        return encode(self, media)

    monkeypatch.setattr(vision, "decode", recording_decode)
    monkeypatch.setattr(Vision, "_encode", recording_encode)
    # Each of the three steps uses its media in the rollout, in the reference model and in two updates.
    settings = ["actor.passes=2", "reference.kl_loss_coef=0.1", "data.val_files=null"]
    train(*settings_for("qwen3_vl"), *settings, f"media.feature_cache_gb={cache_gb}")
    assert len(decoded) == n_encodings
    assert len(encoded) == n_encodings
    (store,) = stores
    assert not store.frames
    assert len(store.features) == n_cached


def test_the_next_steps_media_is_decoded_during_the_update_and_a_resume_draws_the_same(
    train, settings_for, monkeypatch
):
    decoding_threads = set()
    prefetched_counts = []
    update = Actor.update

    def recording_decode(media):
        decoding_threads.add(threading.current_thread())
        return decode(media)

    def recording_update(self, *args, **kwargs):
        prefetched_counts.append(len(self.weights.policy.vision.store.prefetched))
        return update(self, *args, **kwargs)

    monkeypatch.setattr(vision, "decode", recording_decode)
    monkeypatch.setattr(Actor, "update", recording_update)
    settings = [*settings_for("smolvlm"), "data.val_files=null", "media.feature_cache_gb=0", "data.prompts_per_step=3"]
    run = train(*settings, "trainer.save_every=1", "trainer.keep_last=3", folder="run")
    first_step, second_step, last_step = prefetched_counts
    assert first_step > 0
    assert second_step > 0
    assert last_step == 0
    assert threading.main_thread() not in decoding_threads

    # One run goes on from step 1, where it had drawn ahead. The other goes on from its end, where it had not.
    for step in (2, 3):
        shutil.rmtree(run.checkpoints.path(step))
    train(*settings, "trainer.steps=2", folder="extended")
    extended = train(*settings, folder="extended")
    resumed = train(*settings, folder="run")
    assert responses(resumed) == responses(extended)
    assert_same_weights(resumed, extended)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_serving_repeats_the_validation_responses(train, settings_for, kind, tmp_path, monkeypatch):
    template = tmp_path / "prompt.jinja"
    template.write_text("{{ content }} Be brief.")
    prompt_settings = [f"data.format_prompt={template}", "validation.max_frames=2", "media.image_max_pixels=4096"]
    run = train(*settings_for(kind), *prompt_settings, "trainer.steps=1")

    monkeypatch.chdir(tmp_path)
    exported = run.path / "model"
    model = AutoModelForImageTextToText.from_pretrained(exported)
    processor = AutoProcessor.from_pretrained(exported)
    for row, prediction in zip(read_jsonl(tmp_path / "rows.jsonl"), read_jsonl(run.samples("val", 1)), strict=True):
        del row["answer"]
        inputs = model_inputs(exported, row)
        model.base_model.rope_deltas = None
        response = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert processor.tokenizer.decode(response, skip_special_tokens=True) == prediction["response"]


def test_placeholders_are_never_sampled(base, settings_for):
    n_placeholder_ids = 2

    def favour_placeholders(module, inputs, logits):
        return logits + 50 * (torch.arange(logits.shape[-1]) < n_placeholder_ids)

    config = load_config([*base, *settings_for("qwen3_vl")])
    worker = make_worker(config)
    worker.weights.policy.model.lm_head.register_forward_hook(favour_placeholders)
    prompts = PromptBuilder(worker.files, config.data).build(read_split(config, "train"), config.media)
    (completion,) = worker.rollout.generate([Request(prompts[0], (0,))], 8)
    assert min(completion.ids) >= n_placeholder_ids


def test_the_length_limit_counts_media_tokens(train, settings_for, tmp_path):
    settings = [*settings_for("qwen2_5_vl"), "trainer.steps=1", "data.val_files=null"]
    path = tiny.write_jsonl(tmp_path / "one.jsonl", [{"problem": "?", "answer": "a", "image": "a.png"}])
    settings.append(f"data.train_files={path}")
    length = len("user: ?assistant:") + 1 + 2 + 2 * 3  # EOS, the two brackets, and 56 x 84 pixels

    run = train(*settings, f"data.max_prompt_tokens={length}")
    assert series(run, "rollout/prompt_length_mean") == [length]
    with pytest.raises(InputError, match=rf"one.jsonl line 1\b.*\b{length}\b"):
        train(*settings, f"data.max_prompt_tokens={length - 1}")


@pytest.fixture
def train_on_a_clip_that_breaks(train, settings_for, tmp_path, monkeypatch):
    """A function that trains while the clip is overwritten after the first step has read it."""
    prefetch = MediaStore.prefetch

    def break_clip_and_prefetch(self, items):
        (tmp_path / "clip.mp4").write_text("x")
        prefetch(self, items)

    monkeypatch.setattr(MediaStore, "prefetch", break_clip_and_prefetch)
    settings = [*settings_for("smolvlm"), "data.val_files=null", "media.feature_cache_gb=0"]
    return lambda max_failures: train(*settings, f"media.max_failures={max_failures}")


def test_a_file_that_breaks_later_is_skipped_and_counts_once(train_on_a_clip_that_breaks):
    run = train_on_a_clip_that_breaks(max_failures=1)
    assert series(run, "media/failures") == [0, 1, 1]
    assert series(run, "actor/rows") == [16, 12, 12]


def test_a_file_that_breaks_later_stops_the_run_past_the_limit(train_on_a_clip_that_breaks):
    with pytest.raises(RunError, match=r"rows.jsonl line 1\b.*media.max_failures=0"):
        train_on_a_clip_that_breaks(max_failures=0)


@pytest.mark.parametrize(
    ("row", "named_value"),
    [
        ({"problem": "<image><image>", "image": "a.png"}, "1 image"),
        ({"problem": "<video>", "image": "a.png"}, "1 image"),
        ({"problem": "?", "image": "gone.png"}, "gone.png"),
    ],
)
def test_a_row_with_bad_media_is_named_before_step_one(train, settings_for, tmp_path, row, named_value):
    path = tiny.write_jsonl(tmp_path / "bad.jsonl", [row])
    with pytest.raises(InputError, match=f"bad.jsonl line 1.*{named_value}"):
        train(*settings_for("qwen3_vl"), f"data.train_files={path}")


def test_a_text_model_refuses_media(train, tmp_path):
    with pytest.raises(InputError, match=r"rows.jsonl line 1\b.*model.path.*llama"):
        train(f"data.train_files={tiny_vision.write_rows(tmp_path)}")


@pytest.fixture
def distill(train, settings_for):
    """A function that takes one step of distillation on a vision model."""
    settings = [*settings_for("qwen3_vl"), "algorithm=distill", "trainer.steps=1", "data.val_files=null", "rollout.n=2"]
    return lambda *changes: train(*settings, *changes)


def test_the_model_teaches_itself_with_a_hint_after_the_media(distill):
    assert series(distill(), "actor/grad_norm")[0] > 1e-3


def test_a_teacher_sees_the_media_through_its_own_tower(distill, model_folders, tmp_path):
    teacher_folder = shutil.copytree(model_folders["qwen3_vl"], tmp_path / "teacher")
    with_equal_teacher = distill(f"teacher.path={teacher_folder}")
    assert abs(series(with_equal_teacher, "teacher/kl")[0]) < 1e-5

    teacher = AutoModelForImageTextToText.from_pretrained(teacher_folder)
    for weight in teacher.model.visual.parameters():
        weight.data *= 2
    teacher.save_pretrained(teacher_folder)
    with_other_tower = distill(f"teacher.path={teacher_folder}")
    assert series(with_other_tower, "actor/grad_norm")[0] > 1e-3
