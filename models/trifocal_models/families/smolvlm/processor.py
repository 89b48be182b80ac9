"""Idefics3's processor, with a video written as an introduction, and then a timestamp and one tile for each frame."""

import re
from datetime import timedelta

import numpy as np
from PIL import Image

from trifocal_models.families.idefics3 import processor as idefics3
from trifocal_models.families.idefics3.processor import MAX_EDGE, THUMBNAIL, with_longest_edge
from trifocal_models.families.smolvlm.numerals import in_words
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import (
    NO_PIXEL_LIMITS,
    Clip,
    Encode,
    PixelLimits,
    PreparedImage,
    Size,
    UnusableMediaError,
    check_min_pixels,
    text_positions,
)
from trifocal_models.vision.frame_rule import FrameRule

_VIDEO = "<video>"
_OPENING = "You are provided the following series of"
_CLOSING = "\n\n"
_IMAGE_BRANCH = re.compile(r"""(\{%-?)\s*elif\s+(\w+)\[['"]type['"]\]\s*==\s*['"]image['"]\s*-?%\}""")
_MARGIN_SECONDS = 1  # at each end of a long video
_PLANNED_SECONDS = 1000 * 60 - 1  # the budget has room for the digits of timestamps up to this one


class SmolFrameRule(FrameRule):
    """Rounds the count to the nearest and the indexes down, and leaves out the ends of a long video."""

    frames_per_step = 1

    def count(self, seconds: float, fps: float) -> int:
        return round(seconds * fps)

    def indexes(self, count: int, total: int, seconds: float, fps: float, max_frames: int) -> list[int]:
        margin = round(_MARGIN_SECONDS * total / seconds, 6)  # in frames
        first = int(margin)
        last = min(int(total - margin), total - 1)
        # It is transformers that multiplies by the rate here, where a length would divide.
        is_long = seconds - 2 * _MARGIN_SECONDS > max_frames * fps
        if not is_long or last - first + 1 < count:
            first = 0
            last = total - 1
        return np.linspace(first, last, count).astype(int).tolist()


class Processor(idefics3.Processor):
    # `<video>` is not in the vocabulary, so a token that is otherwise only inside an image stands for it.
    video_marker = THUMBNAIL
    # A video's first and last characters merge with the text around it, so they are tokenized with that text. What is
    # left starts at a space between two words and ends with a control token, and no token spans either place.
    respellings = {_VIDEO: THUMBNAIL, THUMBNAIL: f"{_OPENING}{THUMBNAIL}{_CLOSING}"}  # noqa: RUF012
    tokenizer_class = "TokenizersBackend"  # so digits are split off first, unlike in Idefics3 with the same files

    def __init__(self, checkpoint: Checkpoint, encode: Encode, max_pixels: int | None, on_cpu: bool) -> None:
        super().__init__(checkpoint, encode, max_pixels, on_cpu)
        self.embedded_ids = [self.marker_id]
        config = self.video_config
        sampling = config.get("video_sampling") or {}
        self.frame_rule = SmolFrameRule(
            fps=sampling.get("fps") or config.get("fps") or 1,
            min_frames=1,
            max_frames=sampling.get("max_frames") or config.get("num_frames") or 64,
        )
        size = config.get("size") or sampling.get("video_size") or self.config["size"]  # in transformers' order
        self._frame_edge = min(size["longest_edge"], MAX_EDGE)

    @property
    def chat_template(self) -> str | None:
        """Return the template with a branch for videos. The published ones have none, and transformers has its own."""
        source = self.checkpoint.chat_template
        if source is None or _VIDEO in source:
            return source
        return _IMAGE_BRANCH.sub(rf"\1 elif \2['type'] == 'video' %}}{_VIDEO}\g<0>", source)

    def prepare_video(self, clip: Clip, max_tokens: int, limits: PixelLimits = NO_PIXEL_LIMITS) -> PreparedImage:
        tile = self.tile
        check_min_pixels(limits, tile**2, "for each frame, this model's rule")
        if limits.max_pixels and limits.max_pixels < tile**2:
            raise UnusableMediaError(
                f"`max_pixels` is {limits.max_pixels}, but this model sees every frame at {tile}x{tile}, which is "
                f"{tile**2} pixels; lower `max_frames` instead"
            )
        if clip.seconds >= timedelta.max.total_seconds():
            raise UnusableMediaError(f"it lasts {clip.seconds:.3g} seconds, which cannot be written; check `fps`")
        text = _introduction(len(clip.times), clip.seconds) + "".join(map(self._frame_text, clip.times))
        token_ids = self.encode(text)
        if len(token_ids) > max_tokens:
            raise UnusableMediaError(
                f"with such long timestamps it takes {len(token_ids)} tokens, and the limit is {max_tokens} "
                "(--max-video-tokens); lower `max_frames`"
            )

        pixels = np.empty((len(clip.times), tile, tile, 3), np.uint8)
        for index, resized in enumerate(map(self._resized_frame, clip.frames)):
            pixels[index] = resized
        return self._prepared(pixels, token_ids, text_positions(len(token_ids)), Size(tile, tile))

    def most_video_frames(self, max_tokens: int) -> int:
        """Return how many frames fit with the text around them. Frames have one size, so they cannot shrink."""
        per_frame = len(self.encode(self._frame_text(_PLANNED_SECONDS)))
        longest_number = 777  # of those below a thousand, in words
        introduction = len(self.encode(_OPENING + _introduction(longest_number, _PLANNED_SECONDS) + _CLOSING))
        return max(0, (max_tokens - introduction) // per_frame)

    def video_bytes(self, max_frames: int, max_tokens: int) -> int:
        return max_frames * 3 * self.tile**2

    def largest_video_shape(self, max_tokens: int) -> tuple[int, ...]:
        frames = self.most_video_frames(max_tokens)
        return (frames, self.tile, self.tile, 3) if frames else ()

    def _frame_text(self, time: float) -> str:
        minutes, seconds = divmod(int(time), 60)
        return f"\nFrame from {minutes:02}:{seconds:02}:{self.thumbnail_text}"

    def _resized_frame(self, frame: Image.Image) -> np.ndarray:
        """Resize a frame twice as transformers does: to a longest edge, and then to one square tile."""
        resample = self.video_config.get("resample", Image.Resampling.LANCZOS)
        scaled = frame.resize(with_longest_edge(Size(*frame.size), self._frame_edge, multiple=2, least=1), resample)
        return np.asarray(scaled.resize((self.tile, self.tile), resample))


def _introduction(frames: int, seconds: float) -> str:
    """Return the rest of the sentence that `_OPENING` begins."""
    return f" {in_words(frames)} frames from a {timedelta(seconds=int(seconds))} [H:MM:SS] video.\n"
