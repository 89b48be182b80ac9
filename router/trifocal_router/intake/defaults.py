"""Gives a request what the server's flags say of all requests. Whatever it says itself comes first."""

import random
from dataclasses import replace
from typing import Any

from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import ChatPrompt, FrameSampling, InputPrompt, MediaItem, Request, VideoItem


class RequestDefaults:
    """Holds the defaults that the flags give, and applies them to each request.

    With --seed, the n-th request that samples without a seed of its own gets the same one in every run.
    """

    def __init__(self, options: Options, max_video_frames: int) -> None:
        self._template_kwargs = options.default_chat_template_kwargs or {}
        self._frame_sampling = _affordable(options.frame_defaults, max_video_frames)
        self._sampling = options.sampling_defaults.given()
        self._max_tokens = self._sampling.pop("max_new_tokens", None)
        self._seeds = None if options.seed is None else random.Random(str(options.seed))

    def apply(self, request: Request) -> Request:
        return replace(request, prompt=self.apply_to_prompt(request.prompt), params=self._params(request.params))

    def apply_to_prompt(self, prompt: InputPrompt) -> InputPrompt:
        if self._frame_sampling != FrameSampling():
            prompt = replace(prompt, media=[self._with_frame_sampling(item) for item in prompt.media])
        if self._template_kwargs and isinstance(prompt, ChatPrompt):
            defaults = dict(self._template_kwargs)
            if prompt.reasoning_effort:  # which these would overrule
                defaults.pop("enable_thinking", None)
                defaults.pop("reasoning_effort", None)
            prompt = replace(prompt, template_kwargs=defaults | prompt.template_kwargs)
        return prompt

    def _with_frame_sampling(self, item: MediaItem) -> MediaItem:
        """Return a video with the default sampling of frames, and any other item as it is.

        A video's own counts of frames replace all the default ones, which they might contradict. As in vLLM, its own
        `fps` also drops the default `num_frames`, and the other way round.
        """
        if not isinstance(item, VideoItem):
            return item
        own = item.sampling
        default = replace(self._frame_sampling, num_frames=None) if own.fps else self._frame_sampling
        counts = own if own.min_frames or own.max_frames or own.num_frames else default
        fps = own.fps or (None if own.num_frames else default.fps)
        return replace(item, sampling=replace(counts, fps=fps))

    def _params(self, params: Params) -> Params:
        changes: dict[str, Any] = {name: value for name, value in self._sampling.items() if not params.is_set(name)}
        if self._max_tokens:
            changes["max_tokens"] = min(params.max_tokens or self._max_tokens, self._max_tokens)
            changes["min_tokens"] = min(params.min_tokens, self._max_tokens)
            changes["may_end_at_context"] = params.may_end_at_context or params.max_tokens is None
        if changes:
            params = params.model_copy(update=changes)
        if self._seeds and params.seed is None and params.is_sampled:
            params = params.model_copy(update={"seed": self._seeds.getrandbits(53)})
        return params


def _affordable(defaults: dict[str, Any], max_frames: int) -> FrameSampling:
    """Lower the default counts to what --max-video-tokens allows. A request's own would be refused."""
    counts = {name: min(count, max(max_frames, 1)) for name, count in defaults.items() if name != "fps"}
    return FrameSampling(defaults.get("fps"), **counts)
