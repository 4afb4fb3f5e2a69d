"""A row is spans of tokens and media, and rows are merged by what those hold."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from orarl.batch import make_batch
from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.tools.functions import schemas_of
from orarl.tools.settings import ToolsConfig
from orarl.tools.toolbox import Toolbox
from orarl.trainer.stages.update import with_totals
from orarl.types import MEDIA_MARK, Call, Media, Prompt
from tests.helpers import tiny_vision
from tests.helpers.runs import assert_same_training, groups, make_worker, series


@pytest.fixture(params=tiny_vision.KINDS)
def rows(request, base, tmp_path):
    """Workers on the fast and on the padded path, and a batch whose replies differ in little but their images."""
    records, model = tiny_vision.write_rows(tmp_path), tiny_vision.save_model(tmp_path / "model", request.param)
    settings = [*base, f"model.path={model}", f"data.train_files={records}", "data.val_files=null"]
    fast, padded = (
        make_worker(load_config([*settings, *own]))
        for own in ([], ["actor.share_prefix=false", "model.backend=reference"])
    )
    vision, encode = fast.files.vision, fast.files.tokenizer.encode
    size = (56, 84) if request.param == "qwen2_5_vl" else (64, 96)
    first, second = (Media("image", str(tmp_path / f"{name}.png"), size) for name in "ac")
    picture, opening = vision.expand(first), "Let me look at it: "
    plain = Prompt(torch.tensor(encode("What is it?")).numpy())
    seeing = Prompt(torch.tensor(encode(f"{picture} And this?")).numpy(), (second,))
    listed = [
        (prompt, text, media)
        for prompt in (plain, seeing)
        for text, media in [
            (f"{opening}{picture} I see it.", (first,)),
            (f"{opening}{picture} I see it.", (second,)),
            (f"{opening}{picture} I see it. And {picture}!", (first, second)),
            (f"{opening}no need.", ()),
        ]
    ]
    ids = [encode(text) for _, text, _ in listed]
    mask = [[token not in fast.files.banned_ids for token in row] for row in ids]
    data = make_batch(
        uid=["group"] * len(ids),
        prompt=[prompt for prompt, _, _ in listed],
        response_media=[media for _, _, media in listed],
        responses=ids,
        attention_mask=[[1] * len(row) for row in ids],
        response_mask=mask,
        advantages=[[(number - 2.5) * own for own in row] for number, row in enumerate(mask)],
    )
    return fast, padded, with_totals(data)


def test_rows_that_differ_only_in_an_image_have_the_padded_paths_values_and_gradients(rows):
    *workers, data = rows
    fed = []
    workers[0].weights.policy.model.get_input_embeddings().register_forward_hook(
        lambda _, i, __: fed.append(i[0].numel())
    )
    ours, theirs = (w.actor.log_probs(data).log_probs * data.batch["response_mask"] for w in workers)
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)
    assert (ours[0] - ours[1]).abs().max() > 1e-3 and torch.equal(ours[0, :19], ours[1, :19])
    assert sum(fed) < 0.8 * data.batch["attention_mask"].sum()  # what they agree on is still computed once
    for worker in workers:
        worker.actor.backward(data)
    gradients = [{name: p.grad for name, p in worker.weights.trainable.items()} for worker in workers]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)

    data.non_tensor_batch["response_media"][2] = data.non_tensor_batch["response_media"][0]
    with pytest.raises(InputError, match="do not fit its response_media"):
        workers[0].actor.log_probs(data)


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_an_episode_with_images_from_its_environment_trains_as_on_the_padded_path(train, tmp_path, kind):
    settings = tiny_vision.painting(tmp_path, kind)
    run = train(*settings)
    assert_same_training(run, train(*settings, "actor.share_prefix=false", "model.backend=reference"))
    assert series(run, "rollout/logprob_gap")[0] < 1e-4 and series(run, "tools/calls_mean")[0] > 2
    assert series(run, "actor/tokens") == [pytest.approx(12 * series(run, "rollout/length_mean")[0])]
    assert groups(run)[0]["rows"][0]["episode"]["turns"][0]["result"] == "<image>done"


def test_the_frame_tools_show_what_was_asked_for(tmp_path):
    clip = Media("video", str(tiny_vision.write_clip(tmp_path / "a.mp4", np.arange(40) / 10)), (32, 48), (0, 3.9), 4)
    names = "orarl.tools.frames:look", "orarl.tools.frames:zoom"
    prompt, toolbox = Prompt(None, (clip,), tools=names), Toolbox(ToolsConfig(list(names), processes=0))
    assert [list(schema["parameters"]["properties"]) for schema in schemas_of(names)] == [
        ["start", "end"],
        ["box", "time"],
    ]

    def seen(name, **arguments):
        result = toolbox.submit(Call(name, arguments), prompt).result()
        return result.text.replace(MEDIA_MARK, "|"), [np.array(Image.open(io.BytesIO(own))) for own in result.images]

    text, frames = seen("look", start=1, end=2.5, media={"source": "elsewhere"})
    assert text == "1.0 s:|1.5 s:|2.0 s:|2.5 s:|" and [f[4, 24, 0] for f in frames] == pytest.approx(
        [40, 60, 80, 100], abs=4
    )
    _, (red,) = seen("zoom", box=[0, 600, 250, 1000], time=2)
    assert red.shape == (32, 30, 3) and red.mean((0, 1)) == pytest.approx([255, 0, 0], abs=8)
    assert seen("look", start=9, end=10)[0].startswith("Error: give a span")
