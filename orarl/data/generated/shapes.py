"""Two-second clips of a shape that moves and changes colour, with three questions about each."""

import random
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import InputError
from orarl.runtime.cache import cache_folder

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle", "cross")
BACKGROUNDS = ("white", "black", "gray", "pink")
CLIPS_PER_BLOCK = 4  # as many as each question has answers

SIDE_PIXELS = 224
MIN_RADIUS = 35
MAX_RADIUS = 60
FPS = 8
NUM_FRAMES = 16
CLIP_CACHE_NAME = "shapes-1"  # the number changes whenever the clips do


class _Clip(NamedTuple):
    shape: str
    background: str
    first_colour: str
    last_colour: str


def rows(split: str) -> Iterator[dict[str, Any]]:
    """Yield three questions about each clip, without end. A clip is written to the cache when it is first needed.

    In every block of 4 clips, each question has each of its answers once. So a response that ignores the video has a
    mean F1 of 0.25 if it names one answer, and at best 0.4, by naming all.
    """
    for clip_index, clip in enumerate(_random_clips(split)):
        path = cache_folder() / CLIP_CACHE_NAME / f"{split}-{clip_index}.mp4"
        if not path.exists():
            _write_clip(path, clip)
        questions = [
            ("last colour", "What color is the shape at the end of the video?", clip.last_colour),
            ("background", "What color is the background?", clip.background),
            ("shape", "Which shape is in the video?", clip.shape),
        ]
        for source, question, answer in questions:
            yield {
                "problem": f"{question} Answer in one word.",
                "answer": answer,
                "video": str(path),
                "task": "extractive_qa",
                "source": source,
            }


def _random_clips(split: str) -> Iterator[_Clip]:
    for block in count():
        generator = random.Random(f"shapes {split} {block}")
        last_colours = generator.sample(COLOURS, CLIPS_PER_BLOCK)
        shapes = generator.sample(SHAPES, CLIPS_PER_BLOCK)
        backgrounds = generator.sample(BACKGROUNDS, CLIPS_PER_BLOCK)
        for last_colour, shape, background in zip(last_colours, shapes, backgrounds, strict=True):
            first_colour = generator.choice([colour for colour in COLOURS if colour != last_colour])
            yield _Clip(shape, background, first_colour, last_colour)


def _write_clip(path: Path, clip: _Clip) -> None:
    """Encode the clip in a temporary folder, and then move it, so that no other process sees a part of it."""
    try:
        import av
    except ImportError as error:
        raise InputError('generated:shapes needs the video extra. In the checkout: pip install ".[video]"') from error

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        temporary_path = Path(folder, "clip.mp4")
        with av.open(str(temporary_path), "w") as container:
            stream: Any = container.add_stream("libx264", rate=FPS)
            stream.width = SIDE_PIXELS
            stream.height = SIDE_PIXELS
            for image in _draw_frames(clip, random.Random(path.name)):
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())  # this flushes the encoder
        temporary_path.replace(path)


def _draw_frames(clip: _Clip, generator: random.Random) -> Iterator[Any]:
    """Yield the frames of a shape that moves along a random straight line, and changes colour halfway."""
    from PIL import Image, ImageDraw

    radius = generator.randint(MIN_RADIUS, MAX_RADIUS)
    start_x, start_y, end_x, end_y = (generator.uniform(radius, SIDE_PIXELS - radius) for _ in range(4))
    for frame in range(NUM_FRAMES):
        x = start_x + (end_x - start_x) * frame / NUM_FRAMES
        y = start_y + (end_y - start_y) * frame / NUM_FRAMES
        colour = clip.first_colour if frame < NUM_FRAMES // 2 else clip.last_colour

        image = Image.new("RGB", (SIDE_PIXELS, SIDE_PIXELS), clip.background)
        draw = ImageDraw.Draw(image)
        if clip.shape == "circle":
            draw.circle((x, y), radius, fill=colour)
        elif clip.shape == "cross":
            draw.line((x - radius, y, x + radius, y), fill=colour, width=radius // 2)
            draw.line((x, y - radius, x, y + radius), fill=colour, width=radius // 2)
        else:
            num_sides = 4 if clip.shape == "square" else 3
            draw.regular_polygon((x, y, radius), num_sides, fill=colour)
        yield image
