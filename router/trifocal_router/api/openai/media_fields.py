"""The fields that say how images are resized and videos sampled: vLLM's for a request, and Qwen's for one part."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import Field

from trifocal_router.api.fields import Fields, Items
from trifocal_router.errors import InvalidRequestError
from trifocal_router.media_settings import MediaSettings, PixelLimits
from trifocal_router.request import FrameSampling, MediaItem, PromptT, VideoItem

_UNLIMITED = -1  # in vLLM's `media_io_kwargs`
_MAX_FRAME_INDEX = 10**9

# What qwen-vl-utils reads in a part, and we do not.
_QWEN_KEYS = ["resized_height", "resized_width", "total_pixels", "nframes", "video_start", "video_end", "sample_fps"]
# The arguments of transformers' processors, and of InternVL's in vLLM.
_PROCESSOR_KEYS = [
    *("size", "crop_size", "pad_size", "max_image_size", "default_to_square", "resample", "rescale_factor"),
    *("image_mean", "image_std", "do_pad", "do_image_splitting", "image_seq_len", "image_seq_length"),
    *("patch_size", "temporal_patch_size", "merge_size", "input_data_format", "video_metadata"),
    *("crop_to_patches", "min_patches", "max_patches"),
    *("min_dynamic_patch", "max_dynamic_patch", "dynamic_image_size", "use_thumbnail"),
    *("images_kwargs", "videos_kwargs", "text_kwargs"),
]
_ALWAYS_DONE = ["do_resize", "do_rescale", "do_normalize", "do_convert_rgb", "do_sample_frames"]


class ImageFields(Fields):
    refused = dict.fromkeys(_QWEN_KEYS, ())

    min_pixels: int | None = Field(default=None, ge=1)
    max_pixels: int | None = Field(default=None, ge=1)

    def media_settings(self) -> MediaSettings:
        return MediaSettings(PixelLimits(self.min_pixels, self.max_pixels))


class VideoFields(ImageFields):
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    num_frames: int | None = None

    def media_settings(self) -> MediaSettings:
        sampling = FrameSampling(self.fps, self.min_frames, self.max_frames, self.num_frames)
        return MediaSettings(PixelLimits(self.min_pixels, self.max_pixels), sampling)


class ProcessorKwargs(VideoFields):
    """`mm_processor_kwargs`."""

    refused = (
        dict.fromkeys([*_QWEN_KEYS, *_PROCESSOR_KEYS], ())
        | dict.fromkeys(_ALWAYS_DONE, (True,))
        | {"do_center_crop": (False,)}
    )
    harmless = frozenset(
        {"data_format", "device", "disable_grouping", "return_metadata", "return_row_col_info", "return_tensors"}
        | {"use_fast"}
    )

    fps: float | Items[float] | None = None  # type: ignore[assignment]

    def media_settings(self) -> MediaSettings:
        limits = PixelLimits(self.min_pixels, self.max_pixels)
        sampling = FrameSampling(None, self.min_frames, self.max_frames, self.num_frames)
        if isinstance(self.fps, list):
            return MediaSettings(limits, sampling, fps_of_each=self.fps)
        return MediaSettings(limits, replace(sampling, fps=self.fps))


class ImageIoKwargs(ImageFields):
    refused = ImageFields.refused | {"rgba_background_color": ([255, 255, 255],), "image_mode": ("RGB",)}
    harmless = frozenset({"image_backend"})


class VideoIoKwargs(VideoFields):
    """`media_io_kwargs.video`, and in Python a video's metadata."""

    refused = ImageFields.refused | {
        "max_duration": (),
        "video_backend": ("opencv",),  # the others sample in other ways
        "do_sample_frames": (False,),
    }
    harmless = frozenset({"backend", "frame_recovery", "duration"})

    # For a list of frames that were sampled from a longer video, whose rate is then `fps`.
    frames_indices: Items[Annotated[int, Field(ge=0, lt=_MAX_FRAME_INDEX)]] | None = Field(None, max_length=1 << 16)
    total_num_frames: int | None = Field(default=None, ge=1, le=_MAX_FRAME_INDEX)

    def media_settings(self) -> MediaSettings:
        fps = None if self.fps == _UNLIMITED else self.fps
        num_frames = None if self.num_frames == _UNLIMITED else self.num_frames
        sampling = FrameSampling(fps, self.min_frames, self.max_frames, num_frames)
        return MediaSettings(PixelLimits(self.min_pixels, self.max_pixels), sampling)

    def apply_to(self, video: VideoItem) -> VideoItem:
        video = self.media_settings().apply_to_video(video)
        indexes = self.frames_indices
        if indexes is None:
            return video
        fps = video.sampling.fps
        if fps is None or not indexes:
            raise InvalidRequestError("`frames_indices` must have one for each frame, and needs the video's `fps`")
        total_frames = self.total_num_frames or indexes[-1] + 1
        sampling = replace(video.sampling, fps=len(indexes) / total_frames * fps)
        return replace(video, sampling=sampling, times=[index / fps for index in indexes])


class MediaIoKwargs(Fields):
    harmless = frozenset({"audio"})

    image: ImageIoKwargs | None = None
    video: VideoIoKwargs | None = None

    def apply_to(self, item: MediaItem) -> MediaItem:
        if isinstance(item, VideoItem):
            return self.video.apply_to(item) if self.video else item
        return self.image.media_settings().apply_to_item(item) if self.image else item


class MediaFields(ImageFields):
    """What a body says of all its media."""

    mm_processor_kwargs: ProcessorKwargs | None = None
    media_io_kwargs: MediaIoKwargs | None = None

    def apply_media_settings(self, prompt: PromptT) -> PromptT:
        """Return the prompt with the settings given to its media. The more specific come first."""
        for_processor = self.mm_processor_kwargs.media_settings() if self.mm_processor_kwargs else MediaSettings()
        io_kwargs = self.media_io_kwargs or MediaIoKwargs()
        if io_kwargs.video:
            _check_agreement(io_kwargs.video.media_settings().sampling, for_processor.sampling)
        prompt = replace(prompt, media=[io_kwargs.apply_to(item) for item in prompt.media])
        return self.media_settings().apply(for_processor.apply(prompt))


def _check_agreement(for_video: FrameSampling, for_processor: FrameSampling) -> None:
    for name, value in asdict(for_video).items():
        other: Any = getattr(for_processor, name)
        if value and other and value != other:
            raise InvalidRequestError(
                f"`mm_processor_kwargs.{name}` ({other}) contradicts `media_io_kwargs.video` ({value}); give one"
            )
