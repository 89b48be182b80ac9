"""`trifocal batch` on PDFs and multi-page TIFFs. bench/long_document.py does the same with 1,000 pages."""

import gc
import json
import threading
import time
import weakref
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from tests.support.documents import PdfPage, file_part, pdf_file, pdf_of, text_page, tiff_of
from tests.support.forks import ForkedProcess, run_forked
from tests.support.pictures import data_uri, picture
from tests.support.servers import COMMAND
from trifocal.cli.batch_job import command as batch_command
from trifocal.cli.batch_job import job
from trifocal.cli.batch_job.command import run_job
from trifocal.cli.batch_job.lines import Lines
from trifocal.cli.batch_job.page_queue import PageQueue
from trifocal.cli.commands import build_parser
from trifocal_router.intake.documents import opener
from trifocal_router.intake.documents.pdf_worker import PdfWorker
from trifocal_router.options import Options

PICTURES = [picture(1), picture(2), picture(3)]
DEFAULTS = {"prompt": "What?", "max_tokens": 3, "temperature": 0}
MAX_PIXELS = 112 * 140
OLD_REFUSAL = "invalid image: image 1: its 900 bytes are not JPEG, PNG, WEBP, GIF, TIFF, BMP, AVIF or HEIC"
OLD_KEY_REFUSAL = "the line has no `image`, but has the unknown key `file`"


def records(file):
    lines = [json.loads(line) for line in file.read_bytes().splitlines()]
    by_id = {record["id"]: record for record in lines}
    assert len(by_id) == len(lines), "an id has two lines"
    return by_id


def write_lines(file, *lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def command(model, source, output, *flags):
    settings = [f"--model-id={model}", "--device=cpu", f"--max-pixels={MAX_PIXELS}", "--prompt=What?"]
    return [*COMMAND, "batch", source, "-o", output, *settings, *flags]


@pytest.fixture
def run(qwen, tmp_path, forked_shards):
    def run(source, **options):
        options = Options(str(qwen), device="cpu", max_pixels=MAX_PIXELS, allowed_media_hosts="127.0.0.1", **options)
        run_job(options, source, tmp_path / "out", DEFAULTS)
        return records(tmp_path / "out")

    return run


@pytest.fixture
def host(tmp_path):
    """Serves the test's folder. `requested` counts the GETs of each path."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requested[self.path] += 1

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.requested = Counter()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_folder_gives_a_line_for_each_page(qwen, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    files = {
        "a.PDF": pdf_file([text_page("One"), None, text_page("Three")]),
        "cut.pdf": pdf_of(["One"])[:200],
        "locked.pdf": pdf_file([PdfPage()], user_password="secret"),
        "misnamed.png": pdf_of(["One"]),
        "pages.tif": tiff_of(PICTURES[:2]),
        "single.tif": tiff_of(PICTURES[1:2]),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    result = run_forked(command(qwen, folder, tmp_path / "out", "--max-total-tokens=400"))
    assert result.returncode == 3
    assert "0/9" in result.stderr and "9/9" in result.stderr and "6 answers and 3 errors" in result.stderr
    lines = records(tmp_path / "out")
    pages = {id_: (line["document"], line["page"], line["page_count"]) for id_, line in lines.items() if "page" in line}
    assert pages == {
        **{f"a.PDF#page={number}": ("a.PDF", number, 3) for number in (1, 2, 3)},
        "misnamed.png#page=1": ("misnamed.png", 1, 1),
        **{f"pages.tif#page={number}": ("pages.tif", number, 2) for number in (1, 2)},
    }
    errors = {"a.PDF#page=2": "damaged", "cut.pdf": "damaged", "locked.pdf": "password"}
    assert all(cause in lines[id_]["error"] and not lines[id_]["retryable"] for id_, cause in errors.items())

    # The same picture, with the default for pictures and with all the room that there is.
    single, page = lines["single.tif"], lines["pages.tif#page=2"]
    assert single["completion_tokens"] == 256
    assert page["prompt_tokens"] + page["completion_tokens"] == 400
    assert page["text"].startswith(single["text"][:-4])


@pytest.mark.parametrize(("flags", "expected"), [([], {"max_tokens": None}), (["--max-tokens=256"], {})])
def test_a_given_max_tokens_holds_for_pages_too(flags, expected):
    arguments = build_parser().parse_args(["batch", "in", "-o", "out", *flags])
    with patch.object(batch_command, "run_job") as run_job, patch.object(batch_command.outcome, "logger"):
        arguments.run(Options(), arguments)
    *_, defaults = run_job.call_args.args
    assert (defaults["max_tokens"], run_job.call_args.kwargs["long_defaults"]) == (256, expected)


def test_the_forms_of_a_line(run, tmp_path, host):
    tiff = tiff_of(PICTURES)
    (tmp_path / "a.tif").write_bytes(tiff)
    (tmp_path / "download").write_bytes(pdf_of(["One", "Two"]))
    PICTURES[1].save(tmp_path / "b.png")
    question = {"type": "text", "text": "What?"}
    source = write_lines(
        tmp_path / "in",
        {"id": "file", "file": "a.tif", "pages": "2-,2"},
        {"id": "inline", "image": data_uri(tiff), "pages": 2, "max_tokens": 1},
        {"id": "fragment", "image": "a.tif#page=2"},
        {"id": "url", "image": f"{host.url}/download"},
        {"id": "url#page=1", "image": f"{host.url}/b.png"},
        {"id": "notes", "image": "b.png", "file": "a.tif", "pages": "many"},
        {"id": "several", "images": ["a.tif", "b.png"]},
        {"id": "messages", "messages": [{"role": "user", "content": [file_part(tiff, pages="1-2"), question]}]},
        {"id": "beyond", "file": "a.tif", "pages": 4},
        {"id": "which", "images": ["a.tif", "a.tif"], "pages": 1},
        {"id": "which url", "images": ["b.png", f"{host.url}/download"], "pages": 1},
        {"id": "unsound", "file": "a.tif", "pages": "1-2", "top_p": 7},
    )
    lines = run(source)
    errors = {"beyond": "it has 3 pages", "which": "`pages`", "unsound#page=1": "`top_p`", "unsound#page=2": "`top_p`"}
    errors["which url"] = "`pages`"
    second_pages = ["file#page=2", "fragment#page=2", "url#page=1", "notes"]
    others = ["file#page=3", "inline#page=2", "url##page=1", "url##page=2", "several", "messages"]
    assert lines.keys() == {*errors, *second_pages, *others}
    assert all(cause in lines[id_]["error"] for id_, cause in errors.items())
    assert {lines[id_]["logprob"] for id_ in second_pages} == {lines["notes"]["logprob"]}
    assert lines["file#page=3"]["logprob"] != lines["notes"]["logprob"]
    assert lines["inline#page=2"]["completion_tokens"] == 1
    assert [len(lines[id_]["image_sizes"]) for id_ in ("several", "messages")] == [4, 2]
    assert host.requested == {"/download": 2, "/b.png": 1}  # once for each line

    with patch.object(job, "BackgroundEngine", side_effect=AssertionError("nothing is left to do")):
        assert run(source) == lines
    write_lines(tmp_path / "out", *(line for id_, line in lines.items() if id_ != "url##page=2"))
    assert run(source) == lines


def test_no_page_has_the_id_of_another_line():
    entry_ids = {1, "1", "1#", "1#page=2", "1##page=1", "a", "a#", "a#page=1", "a##page=2", "b"}
    lines = Lines(entry_ids, set())
    for entry_id in entry_ids:
        lines.set_pages(entry_id, [1, 2], 2)
    assert len(lines.ids) == 2 * len(entry_ids) and lines.ids.isdisjoint(entry_ids)
    assert [line.id for line in lines.missing("b")] == ["b#page=1", "b#page=2"]


def test_an_output_from_before_there_were_pages_resumes(run, tmp_path, host):
    (tmp_path / "a.tif").write_bytes(tiff_of(PICTURES))
    (tmp_path / "single.tif").write_bytes(tiff_of(PICTURES[:1]))
    (tmp_path / "a.pdf").write_bytes(pdf_of(["One", "Two"]))
    (tmp_path / "junk.png").write_text("junk")
    images = {"tiff": "a.tif", "url": f"{host.url}/a.tif", "single": "single.tif", "pdf": "a.pdf", "junk": "junk.png"}
    entries = [{"id": id_, "image": image} for id_, image in images.items()]
    source = write_lines(tmp_path / "in", *entries, {"id": "file", "file": "a.tif", "pages": 1})
    answer = {"text": "Old", "finish_reason": "stop", "prompt": "What?"}
    refusal = {"error": OLD_REFUSAL, "prompt": "What?"}
    kept = [*({"id": id_} | answer for id_ in ("tiff", "url", "single")), {"id": "junk"} | refusal]
    write_lines(tmp_path / "out", {"id": "pdf"} | refusal, {"id": "file"} | refusal | {"error": OLD_KEY_REFUSAL}, *kept)
    lines = run(source)
    assert list(lines.values())[:4] == kept
    new_ids = {"tiff#page=2", "tiff#page=3", "url#page=2", "url#page=3", "pdf#page=1", "pdf#page=2", "file#page=1"}
    assert set(list(lines)[4:]) == new_ids and all("text" in lines[id_] for id_ in new_ids)
    with patch.object(job, "BackgroundEngine", side_effect=AssertionError("nothing is left to do")):
        assert run(source) == lines


def test_a_document_is_hashed_once_and_rendered_only_as_fast_as_it_is_answered(run, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf_of([f"Page {number}" for number in range(12)]))
    leads = []

    def render(*arguments, usual=PdfWorker.render):
        leads.append(len(leads) + 1 - len(records(tmp_path / "out")))
        return usual(*arguments)

    with (
        patch.object(PdfWorker, "render", render),
        patch.object(opener, "digest_of", side_effect=opener.digest_of) as digest_of,
    ):
        lines = run(write_lines(tmp_path / "in", {"file": "a.pdf"}), max_concurrent_requests=2)
    assert len(lines) == len(leads) == 12 and max(leads) <= 2
    assert digest_of.call_count == 1


def test_a_fetched_document_is_let_go_once_its_pages_are_answered(run, tmp_path, host):
    (tmp_path / "a.tif").write_bytes(tiff_of(PICTURES[:2]))
    alive = weakref.WeakSet()
    counts = []

    def new_tiff(*arguments, usual=opener.Tiff):
        counts.append(len(alive))
        alive.add(tiff := usual(*arguments))
        return tiff

    source = write_lines(tmp_path / "in", *[{"file": f"{host.url}/a.tif"}] * 10)
    gc.disable()  # which runs too seldom to be relied on for large files
    try:
        with patch.object(opener, "Tiff", new_tiff):
            run(source, max_concurrent_requests=1)
    finally:
        gc.enable()
    assert len(counts) == 10 and max(counts) <= 2


def test_fetched_documents_that_find_no_room_are_fetched_again_in_their_turn(run, tmp_path, host):
    (tmp_path / "a.tif").write_bytes(tiff_of(PICTURES[:2]) + bytes(400_000))
    held = []

    def add(queue, *arguments, usual=PageQueue.add):
        usual(queue, *arguments)
        held.append(queue._fetched_bytes())

    source = write_lines(tmp_path / "in", *[{"file": f"{host.url}/a.tif"}] * 12)
    with patch.object(PageQueue, "add", add):
        lines = run(source, intake_memory_mb=1)
    assert lines.keys() == {f"{number}#page={page}" for number in range(1, 13) for page in (1, 2)}
    assert all("text" in line for line in lines.values())
    assert len(held) == 12 and max(held) < 1.5 * (1 << 20)


@pytest.mark.slow
def test_a_killed_run_resumes_inside_a_document(qwen, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(pdf_of([f"Page {number}" for number in range(30)]))
    output = tmp_path / "out"
    arguments = command(qwen, tmp_path / "in", output, "--max-tokens=2", "--max-concurrent-requests=2")
    with ForkedProcess(arguments) as process:
        while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") >= 10):
            time.sleep(0.005)
        process.kill()
    before = output.read_bytes()
    done = len(records(output))
    assert 10 <= done < 30
    resumed = run_forked(arguments)
    assert resumed.returncode == 0 and f"{done}/30" in resumed.stderr
    assert f"Generated {2 * (30 - done)} tokens" in resumed.stderr
    assert output.read_bytes().startswith(before)
    assert sorted(record["page"] for record in records(output).values()) == list(range(1, 31))
