"""How a PDF's page is drawn, its text layer, and what a file that hangs or crashes PDFium costs."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.documents import PdfPage, endless_pdf, pdf_file, pdf_of, pdf_stream, text_page
from tests.support.engines import chat, greedy, outcome, running, until
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.processor import PixelLimits
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake import pipeline
from trifocal_router.intake.documents.pdf_job import CountPages, ExtractText, RenderPage
from trifocal_router.intake.documents.pdf_worker import PdfWorker
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import Options
from trifocal_router.pages import PageChoice
from trifocal_router.request import ChatPrompt, ImageItem
from trifocal_router.worker_process import WorkerProcess

SIDE = 224  # of a square page, in points and in pixels
WHITE, RED, BLUE = [255, 255, 255], [255, 0, 0], [0, 0, 255]
RED_CORNER = f"1 0 0 rg 0 {SIDE / 2} {SIDE / 2} {SIDE / 2} re f"  # the upper left quarter
A4 = 595, 842
TEMPLATE_WITH_TOOLS = (
    '{% if tools %}{{ tools }} <tool_call>{"arguments"}{% endif %}'
    "{% for message in messages %}{{ message.role }} {{ message.tool_calls }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<|image_pad|>' }}{% endfor %}"
    "{% endfor %}"
)


@pytest.fixture(scope="module")
async def engine(qwen, tmp_path_factory):
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("with-tools") / "twin")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE_WITH_TOOLS}))
    async with running(folder, max_pixels=SIDE**2, pdf_memory_mb=128) as engine:
        yield engine


async def answered(engine, prompt):
    """Return a finished generation, with its prompt as it was before the text layers became draft sources."""
    with patch.object(pipeline.Intake, "_add_draft_sources", autospec=True) as add:
        add.side_effect = lambda _, built, __: built
        generation = await engine.start(greedy(prompt, 2))
    await generation.result()
    return generation, add.call_args.args[1]


async def built(engine, *parts):
    return (await answered(engine, chat(*parts)))[1]


async def pixels_of(engine, page, **options):
    ((_, image),) = (await built(engine, pdf_file([page], **options))).images
    return image.pixels[0]


def quarters(pixels):
    """Return the colours in the middles of the upper left, upper right, lower left and lower right quarters."""
    height, width, _ = pixels.shape
    return [pixels[row * height // 4, column * width // 4].tolist() for row in (1, 3) for column in (1, 3)]


def square(content="", entries=""):
    return PdfPage(content, (SIDE, SIDE), entries)


@pytest.mark.parametrize(("rotation", "red_quarter"), [(0, 0), (90, 1), (180, 3), (270, 2)])
async def test_a_page_is_turned_and_on_white(engine, rotation, red_quarter):
    pixels = await pixels_of(engine, square(RED_CORNER, f"/Rotate {rotation}"))
    assert quarters(pixels) == [RED if quarter == red_quarter else WHITE for quarter in range(4)]


async def test_only_the_crop_box_is_shown(engine):
    pixels = await pixels_of(engine, square(RED_CORNER, f"/CropBox [0 {SIDE / 2} {SIDE} {SIDE}] /Rotate 90"))
    assert pixels.shape[0] > 2 * pixels.shape[1] - 56
    assert quarters(pixels) == [RED, RED, WHITE, WHITE]


async def test_annotations_are_drawn_unless_they_are_hidden(engine):
    stamp = pdf_stream(b"0 0 1 rg 0 0 1 1 re f", "/Subtype /Form /BBox [0 0 1 1]")
    shown = "<< /Subtype /Stamp /Rect [0 0 112 112] /AP << /N 3 0 R >> >>"
    hidden = "<< /Subtype /Stamp /Rect [112 0 224 112] /AP << /N 3 0 R >> /F 2 >>"
    pixels = await pixels_of(engine, square(entries=f"/Annots [{shown} {hidden}]"), objects=(stamp,))
    assert quarters(pixels) == [WHITE, WHITE, BLUE, WHITE]


@pytest.mark.parametrize("value", ["", "MMM"])
async def test_a_form_shows_what_was_filled_in_and_no_highlight(engine, value):
    field = f"<< /Subtype /Widget /FT /Tx /T (name) /V ({value}) /Rect [0 112 224 224] /DA (/F1 60 Tf 0 g) /F 4 >>"
    fonts = "/DR << /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    form = f"/AcroForm << /Fields [3 0 R] /NeedAppearances true {fonts} >>"
    pixels = await pixels_of(engine, square(entries="/Annots [3 0 R]"), objects=(field.encode(),), catalog=form)
    assert (pixels[SIDE // 2 :] == 255).all()
    assert (pixels.min(), np.median(pixels[: SIDE // 2].min(axis=2))) == (0 if value else 255, 255)


async def test_a_tiny_page_is_drawn_sharply_and_a_huge_one_cheaply(engine):
    for side in 10, 14_000:
        pixels = await pixels_of(engine, PdfPage(f"0 0 {side / 2} {side} re f", (side, side)))
        assert pixels.shape == (SIDE, SIDE, 3)
        assert (pixels[:, : SIDE // 2 - 1] == 0).all() and (pixels[:, SIDE // 2 + 1 :] == 255).all()


@pytest.mark.parametrize("family", ["qwen", "qwen3", "internvl", "idefics"])
@pytest.mark.parametrize("max_pixels", [None, 200_000])
def test_a_page_has_the_size_and_the_tokens_of_a_large_picture_of_it(request, family, max_pixels):
    processor = PromptBuilder(Checkpoint(request.getfixturevalue(family)), on_cpu=True).processor
    limits = PixelLimits(max_pixels=max_pixels)
    for width, height in A4, (792, 612):
        as_picture = processor.prepare(Image.new("RGB", (3 * width, 3 * height)), limits)
        as_page = processor.prepare_resized(Image.new("RGB", processor.page_size(width, height, limits)))
        assert (as_page.size, as_page.digest) == (as_picture.size, as_picture.digest)


def test_a_family_with_an_enormous_limit_gets_a_sensible_size_unless_more_is_asked_for(qwen):
    processor = PromptBuilder(Checkpoint(qwen), Options(max_pixels=12_000_000)).processor
    assert processor.page_size(*A4) == (1204, 1736)
    width, height = processor.page_size(*A4, PixelLimits(min_pixels=6_000_000))
    assert 6_000_000 <= width * height < 6_200_000


async def test_the_text_layers_are_in_the_prompts_order_also_from_the_cache(engine):
    pdf = pdf_of(["First\nof three", "", "Café"])
    prompt = chat(pdf, "and", pdf_of(["Last"]))
    prompt = replace(prompt, media=[ImageItem(pdf, pages=PageChoice.read("3,2,1")), prompt.media[1]])
    for expected_renders in 4, 0:
        with patch.object(WorkerProcess, "run", side_effect=WorkerProcess.run, autospec=True) as run:
            _, result = await answered(engine, prompt)
        assert result.text_layers == ["Café", "First\r\nof three", "Last"]
        assert sum(isinstance(call.args[1], RenderPage) for call in run.call_args_list) == expected_renders
    last = result.images[-1].image
    assert last.nbytes >= last.pixels.nbytes + len("Last")

    _, truncated = await answered(engine, replace(prompt, keep_last=len(last.token_ids) + 30))
    assert truncated.text_layers == ["Last"]


async def test_the_model_never_sees_the_text_layer(engine):
    invisible = PdfPage("3 Tr " + text_page("Say something else").content)
    with_text, without = [await engine.start(greedy(chat(pdf_file([page])), 8)) for page in (invisible, PdfPage())]
    for generation in with_text, without:
        await generation.result()
    assert b"Say something else" in with_text.prompt.draft_sources.SerializeToString()
    assert with_text.prompt.token_ids.tolist() == without.prompt.token_ids.tolist()
    assert outcome(with_text) == outcome(without)


async def test_a_text_layer_is_bounded_and_valid_unicode(engine):
    lines = "".join(f"1 0 0 1 0 {2 * row} Tm ({f'{row} word ' * 30}) Tj " for row in range(350))
    (text,) = (await built(engine, pdf_file([PdfPage(f"BT /F1 1 Tf {lines} ET")]))).text_layers
    assert 60_000 < len(text) <= 1 << 16

    to_unicode = pdf_stream(b"1 begincodespacerange <00> <FF> endcodespacerange 1 beginbfchar <58> <D800> endbfchar")
    font = "/Font << /F2 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /ToUnicode 3 0 R >> >>"
    page = PdfPage("BT /F2 20 Tf 50 50 Td (aXb) Tj ET", resources=font)
    assert (await built(engine, pdf_file([page], (to_unicode,)))).text_layers == ["ab"]


@pytest.mark.parametrize("limit", [{"wall_seconds": 0}, {"memory_bytes": -(1 << 30)}, {"cpu_seconds": 1e-6}])
async def test_a_page_whose_text_cannot_be_extracted_is_answered_without_it(engine, limit):
    def run(worker, job, limits, stdin, usual=WorkerProcess.run):
        return usual(worker, job, limits._replace(**limit) if isinstance(job, ExtractText) else limits, stdin)

    with patch.object(WorkerProcess, "run", run):
        prompt = await built(engine, pdf_of([f"{limit}\n" * 5000]))
    assert len(prompt.images) == 1 and not prompt.text_layers


async def test_a_large_file_is_not_sent_with_each_page(engine):
    pdf = pdf_file([text_page("One"), text_page("Two")], (pdf_stream(os.urandom(2 << 20)),))
    with patch.object(WorkerProcess, "run", side_effect=WorkerProcess.run, autospec=True) as run:
        assert (await built(engine, pdf)).text_layers == ["One", "Two"]
    jobs = [call.args[1] for call in run.call_args_list]
    assert jobs[0] == CountPages(None) and {job.content for job in jobs} == {None}


async def test_documents_in_tool_results_move_with_them(engine):
    calls = [{"id": name, "type": "function", "function": {"name": "read", "arguments": {}}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Read them"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "image"}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "image"}]},
    ]
    _, prompt = await answered(engine, ChatPrompt(messages, [pdf_of(["b1", "b2"]), pdf_of(["a1", "a2", "a3"])]))
    assert prompt.text_layers == ["a1", "a2", "a3", "b1", "b2"]


async def endless_job(engine):
    """Start a request for a page that takes hours. Return its task, and the process that is drawing the page."""

    def busy_jobs():
        helper = psutil.Process(engine.intake.pdfs._worker._helper._process.pid)
        try:
            return [each for each in helper.children(recursive=True) if each.nice() > 0 and each.cpu_times().user > 0.1]
        except psutil.NoSuchProcess:
            return []

    await built(engine, pdf_of(["The helper has started"]))
    task = asyncio.create_task(engine.start(greedy(chat(endless_pdf()), 1)))
    await until(busy_jobs)
    return task, busy_jobs()[0]


async def test_a_page_that_hangs_holds_up_no_other_and_ends_with_its_request(engine):
    task, process = await endless_job(engine)
    assert (await built(engine, pdf_of(["Meanwhile"]))).text_layers == ["Meanwhile"]
    task.cancel()
    await until(lambda: not process.is_running())
    assert engine.intake.pdfs.memory.held == engine.intake.prepared.held == 0


async def test_many_pages_that_hang_leave_room_for_a_sound_one(engine):
    with (
        patch.object(PdfWorker, "first_cpu_seconds", 0.1),
        patch.object(engine.intake.pdfs.memory, "capacity", 64 << 20),
    ):
        requests = [greedy(chat(endless_pdf() + bytes(number)), 1) for number in range(6)]
        tasks = [asyncio.create_task(engine.start(request)) for request in requests]
        await until(lambda: engine.intake.pdfs.memory.waiting >= 2 and engine.intake.prepared.held >= 6 * 3 * SIDE**2)
        assert (await built(engine, pdf_of(["Among them"]))).text_layers == ["Among them"]
    assert not any(task.done() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert engine.intake.pdfs.memory.held == 0


async def test_a_page_that_hangs_is_ended(engine):
    with (
        patch.object(engine.intake, "_options", replace(engine.options, decode_timeout=1)),
        pytest.raises(InvalidRequestError, match=r"decoding took more than 1 s \(--decode-timeout\)"),
    ):
        await built(engine, endless_pdf())


async def test_a_crash_costs_only_its_own_request(engine):
    task, process = await endless_job(engine)
    process.send_signal(signal.SIGSEGV)
    with pytest.raises(InvalidRequestError, match=r"image 1, page 1: it cannot be decoded: .*Segmentation fault"):
        await task
    assert (await built(engine, pdf_of(["Afterwards"]))).text_layers == ["Afterwards"]


async def test_a_page_that_eats_memory_is_refused_by_name(engine):
    with pytest.raises(InvalidRequestError, match=r"page 1: decoding it takes more than 128 MiB \(--pdf-memory-mb\)"):
        await built(engine, pdf_file([PdfPage("0 0 1 1 re f " * 2_000_000)]))
    assert engine.intake.pdfs.memory.held == 0


def test_the_routers_own_process_does_not_load_pdfium():
    code = "import sys, trifocal.cli.commands, trifocal.offline.llm; sys.exit('pypdfium2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
