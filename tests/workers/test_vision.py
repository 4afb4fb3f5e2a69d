"""Each family against its own processor and top-level forward, with video, image and text rows in one batch."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoProcessor

from orarl.config.loading import load_config
from orarl.data.media.frames import decode
from orarl.errors import InputError, RunError
from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.models.vision import metadata
from orarl.prompts.builder import PromptBuilder
from orarl.serving import model_inputs
from orarl.trainer.build import read_split
from orarl.types import Media, Prompt
from orarl.workers.actor import Actor
from orarl.workers.model import vision
from orarl.workers.model.policy import Replies
from orarl.workers.model.vision import MediaStore
from orarl.workers.rollout.interface import Request
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import ROOT, assert_same_training, assert_same_weights, make_worker, responses, series, weights


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny_vision.save_model(tmp_path_factory.mktemp(kind), kind) for kind in tiny_vision.KINDS}


@pytest.fixture
def settings(folders, tmp_path):
    def make(kind):
        rows = tiny_vision.write_rows(tmp_path)
        reward = f"reward.function={ROOT}/tests/user_rewards.py:spread"
        return (
            f"model.path={folders[kind]}",
            f"data.train_files={rows}",
            f"data.val_files={rows}",
            reward,
            "actor.lr=1e-3",
        )

    return make


def stock_inputs(files, text, media):
    given = {"images": [decode(item)[0] for item in media]} if media else {}
    if media and media[0].kind == "video":
        given = {"videos": [[decode(item) for item in media]], "video_metadata": list(map(metadata, media))}
        given["do_sample_frames"] = False
    options = files.vision.processor_options if media else {}
    return files.vision.processor(text=[text], return_tensors="pt", **given, **options)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_ids_log_probs_and_gradients_are_the_stock_models(base, settings, kind, train_vision):
    if kind.startswith("qwen3") and transformers.__version__.startswith("5.20."):
        pytest.skip("this release's processor puts a second pair of brackets around a video")
    config = load_config(
        [*base, *settings(kind), f"model.train_vision={train_vision}", "actor.gradient_checkpointing=true"]
    )
    files, records = ModelFiles(config.model.path, config.model), read_split(config, "train")
    builder = PromptBuilder(files, config.data)
    prompts = builder.build(records, config.media)
    worker = make_worker(config)
    assert worker.weights.policy.shares_prefix
    done = worker.replier.generate([Request(prompt, (n, k)) for n, prompt in enumerate(prompts) for k in range(2)], 5)
    groups = [Replies(prompt, [c.ids for c in done[2 * n : 2 * n + 2]]) for n, prompt in enumerate(prompts)]
    ours = worker.weights.policy.score(groups, worker.distribution).log_probs

    stock, theirs = AutoModelForImageTextToText.from_pretrained(files.folder), []
    for record, group in zip(records, groups, strict=True):
        inputs = stock_inputs(files, builder.render(record), group.prompt.media)
        assert inputs["input_ids"][0].tolist() == group.prompt.ids.tolist()
        for response in map(torch.tensor, group.responses):
            tails = {"input_ids": response, "attention_mask": response * 0 + 1, "mm_token_type_ids": response * 0}
            row = {k: torch.cat([v, tails[k][None].to(v)], 1) if k in tails else v for k, v in inputs.items()}
            stock.base_model.rope_deltas = None
            if kind == "qwen2_5_vl" and "video_grid_thw" in row:  # its rule has lost the timing; see the next test
                segment = worker.weights.policy._prompt_segment(group.prompt)
                row["position_ids"] = segment.position_ids(row["input_ids"].shape[1])[:, None]
            logits = stock(**row, use_cache=False).logits[0, -len(response) - 1 : -1]
            theirs.append(worker.distribution.log_softmax(logits).gather(1, response[:, None])[:, 0])
    torch.testing.assert_close(ours, torch.cat(theirs), atol=1e-4, rtol=0)
    assert [value for c in done for value in c.log_probs] == pytest.approx(ours.tolist(), abs=1e-4)

    for log_probs in (ours, torch.cat(theirs)):
        (log_probs * torch.linspace(-1, 1, len(ours))).mean().backward()
    trained = {name: parameter.grad for name, parameter in worker.weights.trainable.items()}
    assert any("vis" in name for name in trained) == train_vision
    torch.testing.assert_close(
        trained, {name: stock.get_parameter(name).grad for name in trained}, atol=2e-5, rtol=1e-3
    )


def test_qwen2_5_keeps_fractions_of_a_second_and_goes_on_after_the_clips_last_position(folders):
    files = ModelFiles(str(folders["qwen2_5_vl"]), ModelConfig())
    clip = Media("video", "", (28, 56), tuple(np.arange(8) * 0.375), 3)  # 0.75 s a pair, at 2 positions a second
    times, rows, columns = files.vision.positions(files.config, Prompt(np.array([9, *[1] * 8, 9, 9]), (clip,))).tolist()
    assert times == [0, 1, 1, 2, 2, 4, 4, 5, 5, 6, 7]
    assert (rows, columns) == ([0, *[1] * 8, 6, 7], [0, *[1, 2] * 4, 6, 7])


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_whole_runs_agree_with_the_padded_path_and_export_their_processor(train, settings, kind):
    lora = *settings(kind), "model.lora_rank=2", "reference.kl_loss_coef=0.1", "trainer.steps=2", "rollout.n=4"
    run = train(*lora)
    assert_same_training(run, train(*lora, "actor.share_prefix=false", "media.feature_cache_gb=0"))
    assert max(series(run, "rollout/logprob_gap")) < 1e-4
    assert AutoProcessor.from_pretrained(run.path / "model").chat_template
    _, report = AutoModelForImageTextToText.from_pretrained(run.path / "model", output_loading_info=True)
    assert (
        not report["missing_keys"]
        and not report["unexpected_keys"]
        and not any("lora" in name for name in weights(run))
    )
    assert json.loads((run.path / "model" / "orarl.json").read_text())["media"]["max_frames"] == 128


@pytest.mark.parametrize(("budget", "times"), [(1, 1), (0, 3)])
def test_media_is_encoded_once_per_draw_and_kept_within_budget(train, settings, monkeypatch, budget, times):
    calls, stores, encode = [], set(), vision.Vision._encode
    monkeypatch.setattr(vision, "decode", lambda media: calls.append("decode") or decode(media))
    monkeypatch.setattr(
        vision.Vision, "_encode", lambda self, m: calls.append("encode") or stores.add(self.store) or encode(self, m)
    )
    passes = "actor.passes=2", "reference.kl_loss_coef=0.1"
    train(*settings("qwen3_vl"), *passes, "data.val_files=null", f"media.feature_cache_gb={budget}")
    assert calls.count("decode") == calls.count("encode") == 4 * times
    (store,) = stores
    assert not store.frames and len(store.features) == 4 * budget


def test_the_next_steps_media_is_decoded_during_the_update_and_a_resume_draws_the_same(train, settings, monkeypatch):
    chosen = *settings("smolvlm"), "data.val_files=null", "media.feature_cache_gb=0", "data.prompts_per_step=3"
    waiting, update, threads = [], Actor.update, set()
    monkeypatch.setattr(vision, "decode", lambda media: threads.add(threading.current_thread()) or decode(media))
    monkeypatch.setattr(
        Actor,
        "update",
        lambda self, *a: waiting.append(len(self.weights.policy.vision.store.prefetched)) or update(self, *a),
    )
    run = train(*chosen, "trainer.save_every=1", "trainer.keep_last=3", folder="run")
    assert min(waiting[:2]) > 0 and waiting[2] == 0 and threading.main_thread() not in threads
    for step in (2, 3):
        shutil.rmtree(run.checkpoints.path(step))
    train(*chosen, "trainer.steps=2", folder="extended")
    extended, resumed = train(*chosen, folder="extended"), train(*chosen, folder="run")
    assert responses(resumed) == responses(extended)
    assert_same_weights(resumed, extended)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_serving_repeats_the_validation_answers(train, settings, kind, tmp_path, monkeypatch):
    (tmp_path / "prompt.jinja").write_text("{{ content }} Be brief.")
    own = f"data.format_prompt={tmp_path / 'prompt.jinja'}", "validation.max_frames=2", "media.image_max_pixels=4096"
    run = train(*settings(kind), *own, "trainer.steps=1")
    monkeypatch.chdir(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(run.path / "model")
    processor = AutoProcessor.from_pretrained(run.path / "model")
    rows, seen = (path.read_text().splitlines() for path in (tmp_path / "rows.jsonl", run.samples("val", 1)))
    for row, prediction in zip(map(json.loads, rows), map(json.loads, seen), strict=True):
        del row["answer"]
        inputs = model_inputs(run.path / "model", row)
        model.base_model.rope_deltas = None
        reply = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert processor.tokenizer.decode(reply, skip_special_tokens=True) == prediction["response"]


def test_placeholders_are_never_sampled(base, settings):
    config = load_config([*base, *settings("qwen3_vl")])
    worker = make_worker(config)
    worker.weights.policy.model.lm_head.register_forward_hook(
        lambda _, __, out: out + 50 * (torch.arange(out.shape[-1]) < 2)
    )
    prompts = PromptBuilder(worker.files, config.data).build(read_split(config, "train"), config.media)
    assert min(token for c in worker.replier.generate([Request(prompts[0], (0,))], 8) for token in c.ids) >= 2


def test_the_length_limit_counts_media_tokens(train, settings, tmp_path):
    chosen = *settings("qwen2_5_vl"), "trainer.steps=1", "data.val_files=null"
    path = tiny.write_jsonl(tmp_path / "one.jsonl", [{"problem": "?", "answer": "a", "image": "a.png"}])
    rows = f"data.train_files={path}"
    length = len("user: ?assistant:") + 1 + 2 + 2 * 3  # EOS, the two brackets, and 56 x 84 pixels
    assert series(train(*chosen, rows, f"data.max_prompt_tokens={length}"), "rollout/prompt_length_mean") == [length]
    with pytest.raises(InputError, match=f"one.jsonl line 1: {length} tokens"):
        train(*chosen, rows, f"data.max_prompt_tokens={length - 1}")


def test_a_file_that_breaks_later_is_skipped_and_counted_up_to_the_limit(train, settings, tmp_path, monkeypatch):
    prefetch = MediaStore.prefetch
    monkeypatch.setattr(
        MediaStore, "prefetch", lambda self, media: (tmp_path / "clip.mp4").write_text("x") and prefetch(self, media)
    )
    chosen = "data.val_files=null", "media.feature_cache_gb=0"
    run = train(*settings("smolvlm"), *chosen, "media.max_failures=1")  # the file counts once
    assert series(run, "media/failures") == [0, 1, 1] and series(run, "actor/rows") == [16, 12, 12]
    with pytest.raises(RunError, match="rows.jsonl line 1: cannot read .*media.max_failures=0"):
        train(*settings("smolvlm"), *chosen, "media.max_failures=0")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "<image><image>", "image": "a.png"}, "has 1 image files, but its prompt marks"),
        ({"problem": "<video>", "image": "a.png"}, "has 1 image files, but its prompt marks"),
        ({"problem": "?", "image": "gone.png"}, "cannot read .*gone.png"),
    ],
)
def test_bad_rows_are_named_before_step_one(train, settings, tmp_path, row, message):
    with pytest.raises(InputError, match=f"bad.jsonl line 1.*{message}"):
        train(*settings("qwen3_vl"), f"data.train_files={tiny.write_jsonl(tmp_path / 'bad.jsonl', [row])}")


def test_a_text_model_refuses_media(train, tmp_path):
    with pytest.raises(InputError, match="line 1 has media, but model.path is a llama model"):
        train(f"data.train_files={tiny_vision.write_rows(tmp_path)}")


def test_a_teacher_sees_the_media_with_its_own_tower(train, settings, folders, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(folder := shutil.copytree(folders["qwen3_vl"], tmp_path / "t"))
    common = *settings("qwen3_vl"), "algorithm=distill", "trainer.steps=1", "data.val_files=null", "rollout.n=2"
    assert series(train(*common), "actor/grad_norm")[0] > 1e-3  # the model itself, with a hint after the media
    assert abs(series(train(*common, f"teacher.path={folder}"), "teacher/kl")[0]) < 1e-5
    for weight in model.model.visual.parameters():
        weight.data *= 2
    model.save_pretrained(folder)
    assert series(train(*common, f"teacher.path={folder}"), "actor/grad_norm")[0] > 1e-3
