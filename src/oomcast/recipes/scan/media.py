"""Counts the tokens that an image or a video becomes, with the model's own processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from oomcast.common import debug
from oomcast.common.messages.text import Text, text
from oomcast.recipes.scan.chat import Template
from oomcast.recipes.scan.headers import Shape, read_shape
from oomcast.recipes.scan.protocol import Media, RowError, Settings

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# What LLaMA-Factory and qwen-vl-utils take when the processor would keep every frame.
DEFAULT_FPS = 2.0
_PROBES = (Shape(60, 90), Shape(480, 640), Shape(1300, 500), Shape(1100, 1500))


class Expansion:
    """Measures how many tokens a processor puts in place of each image or video placeholder."""

    def __init__(
        self, processor: ProcessorMixin, settings: Settings, assume: Callable[[Text], None]
    ) -> None:
        self._processor, self._settings, self._assume = processor, settings, assume
        self.template = Template(processor, assume)
        self._tokens = functools.lru_cache(2**16)(self._measure)

    def added(self, media: list[Media]) -> int:
        """Return the tokens that the media add to a text that has one placeholder for each."""
        folders = self._settings.media_folders
        return sum(
            self._tokens(kind, self._shrunk(read_shape(kind, source, folders)))
            for kind, source in media
        )

    def _shrunk(self, shape: Shape) -> Shape:
        limit, pixels = self._settings.max_pixels, shape.height * shape.width
        if limit is None or pixels <= limit:
            return shape
        scale = math.sqrt(limit / pixels)
        return shape._replace(height=int(shape.height * scale), width=int(shape.width * scale))

    def _measure(self, kind: str, shape: Shape) -> int:
        try:
            if kind == "video":
                return self._video(shape)
            if self._offset is not None:
                return self._counted(shape) + self._offset
            return self._image(shape)
        except (RowError, ImportError):
            raise
        except Exception as error:
            size = f"{shape.width} x {shape.height}"
            raise RowError(
                text("scan.processor_refused", size=size, reason=str(error)[:200])
            ) from error

    @functools.cached_property
    def _offset(self) -> int | None:
        """The gap between the processor's quick count, which needs no pixels, and real calls.

        None if it has no such count, or the gap varies with the size, so that it cannot be trusted.
        """
        try:
            offsets = {self._image(shape) - self._counted(shape) for shape in _PROBES}
        except Exception as error:  # only speed is lost: each size is then really processed
            debug.caught("counting image tokens without pixels", error)
            return None
        return offsets.pop() if len(offsets) == 1 else None

    def _counted(self, shape: Shape) -> int:
        sizes = [[shape.height, shape.width]]
        return int(self._processor._get_num_multimodal_tokens(sizes)["num_image_tokens"][0])

    def _image(self, shape: Shape) -> int:
        from PIL import Image

        return self._growth("image", images=[Image.new("RGB", (shape.width, shape.height))])

    def _video(self, shape: Shape) -> int:
        import torch

        videos = getattr(self._processor, "video_processor", None)
        if videos is None:
            raise RowError(text("scan.no_video"))
        fps = shape.fps or DEFAULT_FPS
        frames = shape.frames
        metadata: dict[str, object] = {
            "total_num_frames": frames,
            "fps": fps,
            "duration": frames / fps,
        }
        own_rule = shape.fps is not None and self._settings.fps is None
        own_rule = own_rule and bool(getattr(videos, "do_sample_frames", False))
        if not own_rule:
            if shape.fps is not None:
                rate = self._settings.fps or DEFAULT_FPS
                self._assume(text("scan.sampled", fps=rate))
                frames = max(1, min(frames, int(frames / fps * rate)))
            step = (shape.frames - 1) / max(1, frames - 1)
            metadata["frames_indices"] = [round(index * step) for index in range(frames)]
        video = torch.empty(frames, 3, shape.height, shape.width, dtype=torch.uint8, device="meta")
        return self._growth(
            "video", videos=[video], video_metadata=[metadata], do_sample_frames=own_rule
        )

    def _growth(self, kind: str, **media: object) -> int:
        """Run the processor on one blank image or video, and count the tokens that it adds."""
        parts = [{"type": kind}, {"type": "text", "text": "a"}]
        prompt = self.template.render([[{"role": "user", "content": parts}]])
        before = self._processor.tokenizer(prompt)["input_ids"][0]
        after = self._processor(text=prompt, **media)["input_ids"][0]
        return len(after) - len(before)
