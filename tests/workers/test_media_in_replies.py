"""Responses that hold images from a tool or an environment. Rows share work only where their media agree too."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from orarl.batch import make_batch
from orarl.errors import InputError
from orarl.tools.functions import schemas_of
from orarl.tools.settings import ToolsConfig
from orarl.tools.toolbox import Toolbox
from orarl.trainer.run.settings import load_config
from orarl.trainer.stages.update import with_totals
from orarl.types import MEDIA_MARK, Call, Media, Prompt
from tests.helpers import tiny_vision
from tests.helpers.runs import assert_same_training, groups, make_worker, series

PADDED = ("actor.share_prefix=false", "model.backend=reference")
FRAME_TOOLS = ("orarl.tools.frames:look", "orarl.tools.frames:zoom")
OPENING = "Let me look at it: "  # one token for each character


def batch_with_images(files, first, second):
    """Return four responses to each of two prompts. They differ in little but the images `first` and `second`."""
    encode = files.tokenizer.encode
    image = files.vision.expand(first)
    text_prompt = Prompt(np.array(encode("What is it?")))
    image_prompt = Prompt(np.array(encode(f"{image} And this?")), (second,))
    texts = [
        f"{OPENING}{image} I see it.",
        f"{OPENING}{image} I see it.",
        f"{OPENING}{image} I see it. And {image}!",
        f"{OPENING}no need.",
    ]
    media = [(first,), (second,), (first, second), ()]
    responses = [encode(text) for text in texts * 2]
    masks = [[token not in files.banned_ids for token in response] for response in responses]
    batch = make_batch(
        uid=["group"] * len(responses),
        prompt=[text_prompt] * 4 + [image_prompt] * 4,
        response_media=media * 2,
        responses=responses,
        attention_mask=[[1] * len(response) for response in responses],
        response_mask=masks,
        advantages=[[(row - 2.5) * trained for trained in mask] for row, mask in enumerate(masks)],
    )
    return with_totals(batch)


def gradients(worker, batch):
    worker.actor.backward(batch)
    return {name: parameter.grad for name, parameter in worker.weights.trainable.items()}


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_rows_that_differ_only_in_an_image_have_the_padded_paths_values_and_gradients(base, tmp_path, kind):
    records = tiny_vision.write_rows(tmp_path)
    model = tiny_vision.save_model(tmp_path / "model", kind)
    settings = [*base, f"model.path={model}", f"data.train_files={records}", "data.val_files=null"]
    shared = make_worker(load_config(settings))
    padded = make_worker(load_config([*settings, *PADDED]))
    size = (56, 84) if kind == "qwen2_5_vl" else (64, 96)
    first = Media("image", str(tmp_path / "a.png"), size)
    second = Media("image", str(tmp_path / "c.png"), size)
    batch = batch_with_images(shared.files, first, second)
    computed_tokens = []
    embeddings = shared.weights.policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, inputs, output: computed_tokens.append(inputs[0].numel()))

    log_probs = shared.actor.log_probs(batch).log_probs * batch.batch["response_mask"]
    expected = padded.actor.log_probs(batch).log_probs * batch.batch["response_mask"]

    torch.testing.assert_close(log_probs, expected, atol=3e-5, rtol=1e-5)
    assert torch.equal(log_probs[0, : len(OPENING)], log_probs[1, : len(OPENING)])
    assert (log_probs[0] - log_probs[1]).abs().max() > 1e-3
    assert sum(computed_tokens) < 0.8 * batch.batch["attention_mask"].sum()  # What rows agree on is computed once.
    torch.testing.assert_close(gradients(shared, batch), gradients(padded, batch), atol=2e-5, rtol=1e-4)

    media = batch.non_tensor_batch["response_media"]
    media[2] = media[0]  # This leaves one image for the placeholders of two.
    with pytest.raises(InputError, match="response_media"):
        shared.actor.log_probs(batch)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_an_episode_with_images_from_its_environment_trains_as_on_the_padded_path(train, tmp_path, kind):
    settings = tiny_vision.painting(tmp_path, kind)
    run = train(*settings)
    assert_same_training(run, train(*settings, *PADDED))
    assert series(run, "rollout/logprob_gap")[0] < 1e-4
    assert series(run, "tools/calls_mean")[0] > 2
    assert series(run, "actor/tokens") == [pytest.approx(12 * series(run, "rollout/length_mean")[0])]
    first_turn = groups(run)[0]["rows"][0]["episode"]["turns"][0]
    assert first_turn["result"] == "<image>done"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Return a video of 4 seconds, whose brightness shows the time."""
    path = tiny_vision.write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", np.arange(40) / 10)
    return Media("video", str(path), size=(32, 48), times=(0, 3.9), duration=4)


def call_frame_tool(clip, name, **arguments):
    """Return the result's text with a bar for each image, and the images' pixels."""
    toolbox = Toolbox(ToolsConfig(list(FRAME_TOOLS), processes=0))
    result = toolbox.submit(Call(name, arguments), Prompt(None, (clip,), tools=FRAME_TOOLS)).result()
    images = [np.array(Image.open(io.BytesIO(image))) for image in result.images]
    return result.text.replace(MEDIA_MARK, "|"), images


def test_the_model_is_not_shown_the_media_argument():
    look, zoom = schemas_of(FRAME_TOOLS)
    assert list(look["parameters"]["properties"]) == ["start", "end"]
    assert list(zoom["parameters"]["properties"]) == ["box", "time"]


def test_look_shows_the_span_of_the_prompts_video_whatever_media_the_model_passes(clip):
    text, frames = call_frame_tool(clip, "look", start=1, end=2.5, media={"source": "elsewhere"})
    assert text == "1.0 s:|1.5 s:|2.0 s:|2.5 s:|"
    assert [frame[4, 24, 0] for frame in frames] == pytest.approx([40, 60, 80, 100], abs=4)


def test_look_past_the_end_is_an_error(clip):
    text, _ = call_frame_tool(clip, "look", start=9, end=10)
    assert text.startswith("Error: give a span")


def test_zoom_enlarges_the_box(clip):
    _, (red_corner,) = call_frame_tool(clip, "zoom", box=[0, 600, 250, 1000], time=2)
    assert red_corner.shape == (32, 30, 3)
    assert red_corner.mean((0, 1)) == pytest.approx([255, 0, 0], abs=8)
