"""A row is spans of tokens and media, and rows are merged by what those hold."""

import pytest
import torch

from orarl.batch import make_batch
from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.trainer.stages.update import with_totals
from orarl.types import Media, Prompt
from tests import tiny_vision
from tests.conftest import make_worker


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
