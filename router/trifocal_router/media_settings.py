"""What a request says of how its images and videos are resized and sampled."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from trifocal_models.processor import NO_PIXEL_LIMITS, PixelLimits
from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import FrameSampling, MediaItem, PromptT, VideoItem


@dataclass(frozen=True)
class MediaSettings:
    """Settings for images and videos. An item's own come first, but the lower `max_pixels` holds."""

    limits: PixelLimits = NO_PIXEL_LIMITS
    sampling: FrameSampling = FrameSampling()  # noqa: RUF009 (it is frozen)
    fps_of_each: Sequence[float] | None = None  # of a prompt's videos

    @classmethod
    def of(cls, item: MediaItem) -> "MediaSettings":
        return cls(item.limits, item.sampling) if isinstance(item, VideoItem) else cls(item.limits)

    def apply(self, prompt: PromptT) -> PromptT:
        media = [self.apply_to_item(item) for item in prompt.media]
        video_indexes = [index for index, item in enumerate(media) if item.kind == "video"]
        if self.fps_of_each and video_indexes:
            if len(self.fps_of_each) != len(video_indexes):
                raise InvalidRequestError(f"`fps` has {len(self.fps_of_each)} numbers for {len(video_indexes)} videos")
            for index, fps in zip(video_indexes, self.fps_of_each, strict=True):
                media[index] = MediaSettings(sampling=FrameSampling(fps)).apply_to_item(media[index])
        return replace(prompt, media=media)

    def apply_to_item(self, item: MediaItem) -> MediaItem:
        if isinstance(item, VideoItem):
            return self.apply_to_video(item)
        return replace(item, limits=self._limits_for(item))

    def apply_to_video(self, video: VideoItem) -> VideoItem:
        own = {name: value for name, value in asdict(video.sampling).items() if value is not None}
        return replace(video, limits=self._limits_for(video), sampling=replace(self.sampling, **own))

    def _limits_for(self, item: MediaItem) -> PixelLimits:
        max_pixels = min(filter(None, [item.limits.max_pixels, self.limits.max_pixels]), default=None)
        return PixelLimits(item.limits.min_pixels or self.limits.min_pixels, max_pixels)
