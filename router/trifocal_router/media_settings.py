"""What a request says of how its images and videos are resized and sampled."""

from dataclasses import asdict, dataclass, replace

from trifocal_models.processor import NO_PIXEL_LIMITS, PixelLimits
from trifocal_router.request import FrameSampling, MediaItem, PromptT, VideoItem

LOW_DETAIL_PIXELS = 512**2  # OpenAI's `"detail": "low"`


@dataclass(frozen=True)
class MediaSettings:
    """The settings for all of a prompt's media. An item's own come first, but the lower `max_pixels` holds."""

    limits: PixelLimits = NO_PIXEL_LIMITS
    sampling: FrameSampling = FrameSampling()  # noqa: RUF009 (it is frozen)

    def apply(self, prompt: PromptT) -> PromptT:
        return replace(prompt, media=[self._apply_to_item(item) for item in prompt.media])

    def _apply_to_item(self, item: MediaItem) -> MediaItem:
        max_pixels = min(filter(None, [item.limits.max_pixels, self.limits.max_pixels]), default=None)
        item = replace(item, limits=PixelLimits(item.limits.min_pixels or self.limits.min_pixels, max_pixels))
        if not isinstance(item, VideoItem):
            return item
        own = {name: value for name, value in asdict(item.sampling).items() if value is not None}
        return replace(item, sampling=replace(self.sampling, **own))
