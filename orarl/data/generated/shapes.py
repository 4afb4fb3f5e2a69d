"""Two-second clips of a shape that moves and changes colour, with three questions about each."""

import random
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from orarl.data.media.plan import cache_folder
from orarl.errors import InputError

COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle", "cross")
GROUNDS = ("white", "black", "gray", "pink")
SIDE, FPS, FRAMES = 224, 8, 16


def rows(split: str) -> Iterator[dict[str, Any]]:
    """In every 4 clips each question has each of its answers once.

    So a reply that ignores the video has a mean F1 of 0.25 if it names one answer, and at best 0.4, by naming all.
    """
    for block in count():
        generator = random.Random(f"shapes {split} {block}")
        colours, shapes, grounds = (generator.sample(options, 4) for options in (COLOURS, SHAPES, GROUNDS))
        for number, (last, shape, ground) in enumerate(zip(colours, shapes, grounds, strict=True)):
            first = generator.choice([colour for colour in COLOURS if colour != last])
            path = cache_folder() / "shapes-1" / f"{split}-{4 * block + number}.mp4"
            if not path.exists():
                _write_clip(path, shape, ground, first, last)
            for source, problem, answer in (
                ("last colour", "What color is the shape at the end of the video?", last),
                ("background", "What color is the background?", ground),
                ("shape", "Which shape is in the video?", shape),
            ):
                row = {"problem": f"{problem} Answer in one word.", "answer": answer, "video": str(path)}
                yield row | {"task": "extractive_qa", "source": source}


def _write_clip(path: Path, shape: str, ground: str, first: str, last: str) -> None:
    try:
        import av
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise InputError('generated:shapes needs the video extra. In the checkout: pip install ".[video]"') from error

    generator = random.Random(path.name)
    radius = generator.randint(35, 60)
    x0, y0, x1, y1 = (generator.uniform(radius, SIDE - radius) for _ in range(4))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with av.open(f"{scratch}/clip.mp4", "w") as container:
            stream: Any = container.add_stream("libx264", rate=FPS)
            stream.width = stream.height = SIDE
            for frame in range(FRAMES):
                x, y = x0 + (x1 - x0) * frame / FRAMES, y0 + (y1 - y0) * frame / FRAMES
                image = Image.new("RGB", (SIDE, SIDE), ground)
                pen, colour = ImageDraw.Draw(image), first if frame < FRAMES // 2 else last
                if shape == "circle":
                    pen.circle((x, y), radius, fill=colour)
                elif shape == "cross":
                    pen.line((x - radius, y, x + radius, y), colour, radius // 2)
                    pen.line((x, y - radius, x, y + radius), colour, radius // 2)
                else:
                    pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())
        Path(scratch, "clip.mp4").replace(path)
