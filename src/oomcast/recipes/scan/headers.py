"""Reads the sizes of images and videos from their headers, without decoding them."""

from __future__ import annotations

import base64
import io
import os
from typing import NamedTuple

from oomcast.common.messages.text import text
from oomcast.recipes.scan.protocol import RowError

_ORIENTATION = 0x0112  # the EXIF tag; values 5 to 8 swap width and height


class Shape(NamedTuple):
    """The size of an image or a video. An image has one frame."""

    height: int
    width: int
    frames: int = 1
    fps: float | None = None  # None: the frames were chosen already


def read_shape(kind: str, source: object, folders: list[str]) -> Shape:
    """Read the size of `source`, which is a path, bytes, a data URL or a list of frames.

    Relative paths are looked for in each of `folders`.
    """
    if kind == "video" and isinstance(source, list) and source:
        return read_shape("image", source[0], folders)._replace(frames=len(source))
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url")
    name = source[:200] if isinstance(source, str) else f"<{kind}>"
    try:
        return (_image if kind == "image" else _video)(_locate(source, folders))
    except (RowError, ImportError):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise RowError(text("scan.bad_media", name=name, reason=str(error)[:200])) from error


def _locate(source: object, folders: list[str]) -> str | io.BytesIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str):
        raise RowError(text("scan.no_media", name=str(source)[:200]))
    if source.startswith("data:"):
        return io.BytesIO(base64.b64decode(source.partition(",")[2]))
    name = os.path.expanduser(source.removeprefix("file://"))
    if "://" in name:
        raise RowError(text("scan.remote_media", name=name[:200]))
    for folder in folders:
        for spelling in (name, name.replace("\\", "/")):
            if os.path.isfile(path := os.path.abspath(os.path.join(folder, spelling))):
                return path
    raise RowError(text("scan.no_media", name=name[:200]))


def _image(file: str | io.BytesIO) -> Shape:
    from PIL import Image

    with Image.open(file) as image:
        width, height = image.size
        # Asking a PNG for tags that were not in its header would decode it.
        turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
    return Shape(width, height) if turned else Shape(height, width)


def _video(file: str | io.BytesIO) -> Shape:
    import av

    # A playlist may name other files, but nothing is fetched.
    with av.open(file, options={"protocol_whitelist": "file"}) as container:
        stream = container.streams.video[0]
        fps = float(stream.average_rate or stream.guessed_rate)
        frames = stream.frames or round(container.duration / av.time_base * fps)
        return Shape(stream.height, stream.width, frames, fps)
