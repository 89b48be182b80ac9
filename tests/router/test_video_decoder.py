"""Video files are decoded in a real worker process, which bounds their memory and ends with their clients."""

import asyncio
import os
import signal
from unittest.mock import patch

import psutil
import pytest

from tests.support.engines import chat, until
from tests.support.prompts import build_prompt
from tests.support.videos import video_file
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.errors import InvalidRequestError, UnavailableError
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.intake.media.clock import DecodeClock, Subject
from trifocal_router.intake.media.video_decoder import VideoDecoder
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.request import FrameSampling, VideoItem
from trifocal_router.worker_process import WorkerProcess

MEMORY_BYTES = 96 << 20


@pytest.fixture(scope="module")
def builder(qwen3):
    """Qwen3-VL's processor needs its tokenizer, for the timestamps."""
    return PromptBuilder(Checkpoint(qwen3), on_cpu=True)


@pytest.fixture(scope="module")
def decoder(builder):
    decoder = VideoDecoder(builder.processor, builder.media.cache, MEMORY_BYTES, media_workers=1)
    yield decoder
    decoder.stop("the test has ended")


def job_of(builder, file):
    return builder.media.inspect(VideoItem(file), b"", lambda: None)


async def decode(decoder, job, seconds=60):
    return await decoder.decode(job, Ticket(), DecodeClock(seconds), Subject(VideoItem(job.content), 1))


@pytest.fixture
def endless_job(builder, tmp_path):
    """Return a job that waits for ever, since its file is a pipe that nobody writes to."""
    os.mkfifo(tmp_path / "pipe")
    return job_of(builder, video_file(3))._replace(content=tmp_path / "pipe")


async def running_job(decoder):
    """Wait for the one job's process, which is below the helper and the monitor, and return it."""
    await until(lambda: decoder._worker._helper)
    helper = psutil.Process(decoder._worker._helper._process.pid)
    await until(lambda: len(helper.children(recursive=True)) == 2)
    return next(each for each in helper.children(recursive=True) if each.ppid() != helper.pid)


async def test_a_file_that_needs_more_memory_starts_again_and_gives_the_same_pixels(builder, decoder):
    file = video_file(6, size=(1920, 1080))
    ((_, expected),) = build_prompt(builder, chat(VideoItem(file))).images
    with patch.object(WorkerProcess, "run", side_effect=WorkerProcess.run, autospec=True) as run:
        video = await decode(decoder, job_of(builder, file))
    assert video.digest == expected.digest
    assert run.call_count > 1
    assert job_of(builder, file).prepare() is video  # from the pixel cache


async def test_the_time_of_a_discarded_attempt_is_not_counted(builder, decoder):
    job = job_of(builder, video_file(7, size=(1920, 1080)))
    with patch.object(WorkerProcess, "run", side_effect=WorkerProcess.run, autospec=True) as run:
        await decode(decoder, job)
    assert run.call_count > 1
    assert {call.args[2].wall_seconds for call in run.call_args_list} == {60}


async def test_the_resized_frames_do_not_count_as_the_decoders_memory(qwen2_5):
    builder = PromptBuilder(Checkpoint(qwen2_5), Options(max_video_tokens=32768))
    decoder = VideoDecoder(builder.processor, builder.media.cache, MEMORY_BYTES, media_workers=1)
    try:
        file = video_file(120, size=(640, 480))
        video = await decode(decoder, builder.media.inspect(VideoItem(file, FrameSampling(fps=100)), b"", lambda: None))
    finally:
        decoder.stop("the test has ended")
    assert video.pixels.nbytes > MEMORY_BYTES


async def test_a_file_that_needs_too_much_memory_is_refused_by_name(builder, decoder):
    with pytest.raises(InvalidRequestError, match=r"video 1: decoding it takes more than 96 MiB \(--video-memory-mb\)"):
        await decode(decoder, job_of(builder, video_file(2, size=(5000, 4000))))
    assert decoder.memory.held == 0


async def test_decoding_ends_when_its_client_leaves(decoder, endless_job):
    task = asyncio.create_task(decode(decoder, endless_job))
    process = await running_job(decoder)
    task.cancel()
    await until(lambda: not process.is_running())
    assert decoder.memory.held == 0


async def test_a_video_in_progress_gets_the_reason_for_a_stop(builder, endless_job):
    decoder = VideoDecoder(builder.processor, builder.media.cache, MEMORY_BYTES, media_workers=1)
    task = asyncio.create_task(decode(decoder, endless_job))
    await running_job(decoder)
    decoder.stop("the server is shutting down")
    with pytest.raises(UnavailableError, match="the server is shutting down"):
        await task


async def test_a_decoder_that_hangs_is_ended(decoder, endless_job):
    with pytest.raises(InvalidRequestError, match="--decode-timeout"):
        await decode(decoder, endless_job, seconds=0.2)


async def test_a_decoder_that_crashes_costs_only_its_own_request(builder, decoder, endless_job):
    task = asyncio.create_task(decode(decoder, endless_job))
    (await running_job(decoder)).send_signal(signal.SIGSEGV)
    with pytest.raises(InvalidRequestError, match=r"it cannot be decoded: .*Segmentation fault"):
        await task
    assert len((await decode(decoder, job_of(builder, video_file(4)))).pixels) == 2
