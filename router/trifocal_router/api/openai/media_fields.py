"""The fields that say how images are resized and videos sampled: vLLM's for a request, and Qwen's for one part."""

from dataclasses import asdict, replace
from typing import Any

from pydantic import Field

from trifocal_router.api.fields import Fields, Items
from trifocal_router.errors import InvalidRequestError
from trifocal_router.media_settings import MediaSettings, PixelLimits
from trifocal_router.request import FrameSampling, PromptT

_UNLIMITED = -1  # in vLLM's `media_io_kwargs`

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
    refused = ImageFields.refused | {
        **dict.fromkeys(["frames_indices", "total_num_frames", "duration", "max_duration"], ()),
        "video_backend": ("opencv",),  # the others sample in other ways
        "do_sample_frames": (False,),
    }
    harmless = frozenset({"backend", "frame_recovery"})

    def media_settings(self) -> MediaSettings:
        """As in vLLM, `num_frames` beside `fps` is only the most frames."""
        fps = None if self.fps == _UNLIMITED else self.fps
        num_frames = None if self.num_frames == _UNLIMITED else self.num_frames
        sampling = FrameSampling(fps, self.min_frames, self.max_frames, num_frames)
        if fps and num_frames:
            sampling = FrameSampling(fps, self.min_frames, max_frames=num_frames)
        return MediaSettings(PixelLimits(self.min_pixels, self.max_pixels), sampling)


class MediaIoKwargs(Fields):
    harmless = frozenset({"audio"})

    image: ImageIoKwargs | None = None
    video: VideoIoKwargs | None = None


class MediaFields(ImageFields):
    """What a body says of all its media."""

    mm_processor_kwargs: ProcessorKwargs | None = None
    media_io_kwargs: MediaIoKwargs | None = None

    def apply_media_settings(self, prompt: PromptT) -> PromptT:
        """Return the prompt with the settings given to its media. The more specific come first."""
        for_processor = self.mm_processor_kwargs.media_settings() if self.mm_processor_kwargs else MediaSettings()
        io_kwargs = self.media_io_kwargs or MediaIoKwargs()
        if io_kwargs.image:
            prompt = io_kwargs.image.media_settings().apply(prompt, kind="image")
        if io_kwargs.video:
            for_video = io_kwargs.video.media_settings()
            _check_agreement(for_video.sampling, for_processor.sampling)
            prompt = for_video.apply(prompt, kind="video")
        return self.media_settings().apply(for_processor.apply(prompt))


def _check_agreement(for_video: FrameSampling, for_processor: FrameSampling) -> None:
    for name, value in asdict(for_video).items():
        other: Any = getattr(for_processor, name)
        if value and other and value != other:
            raise InvalidRequestError(
                f"`mm_processor_kwargs.{name}` ({other}) contradicts `media_io_kwargs.video` ({value}); give one"
            )
