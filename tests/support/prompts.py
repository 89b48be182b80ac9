"""Builds a prompt with no engine."""

from trifocal_router.intake.media.clock import DecodeClock
from trifocal_router.intake.media.video_job import VideoJob, read_video

AMPLE_SECONDS = 120


def build_prompt(builder, given, max_tokens=4096):
    """Do on this thread what `Intake` does in several jobs, and in a worker process."""
    clock = DecodeClock(AMPLE_SECONDS)
    partial = builder.begin(given, max_tokens)
    while marker := partial.next_marker():
        with clock.running(marker.subject):
            inspected = builder.media.inspect(marker.subject.item, given.cache_salt, clock.check)
            if isinstance(inspected, VideoJob):
                partial.add(read_video(builder.processor, inspected))
            else:
                partial.add(inspected.prepare())
    return partial.finish()
