"""A document's page, read whole by granite-docling here and in other servers, which take turns.

Trifocal gets the page as a PDF, so it draws the page within its time, and drafts from the text layer. The peers take no
PDF, and get a PNG of the pixels that Trifocal draws.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

import httpx

from bench.debian_pages import PAGES
from bench.figures import report, rotated
from bench.page_requests import DOCLING, Timed, ask, page_body
from bench.peer_workloads import OURS, PAGE
from bench.sides import OUTPUT, SERVE, Side, peer_sides
from bench.workload import CHAT_ROUTE, Json, chat_body, image_part, message
from tests.support.documents import file_part
from tests.support.pictures import data_uri
from trifocal_models.loading.hub import find_checkpoint
from trifocal_models.processor import Processor
from trifocal_router.intake.documents.pdf import PdfFile
from trifocal_router.intake.prompt import PromptBuilder

_LENGTH_TOLERANCE = 0.1  # sides round differently, so their greedy answers differ a little


def run(rounds: int, peers: Sequence[str] = ()) -> None:
    """Compare with the peers, each given as NAME=COMMAND. Each round has another page, so that no cache helps."""
    pages = PAGES["Prose"][:rounds]
    pdfs = [page.as_pdf() for page in pages]
    checkpoint = find_checkpoint(DOCLING)
    processor = PromptBuilder(checkpoint, on_cpu=True).processor
    pictures = [_drawn(pdf, processor) for pdf in pdfs]
    ours = Side(OURS, SERVE, checkpoint.folder)
    sides = [ours, *peer_sides(peers, checkpoint.folder)]

    answers: dict[str, list[Timed]] = {side.name: [] for side in sides}
    OUTPUT.mkdir(exist_ok=True)
    with open(OUTPUT / "page-peers.log", "w") as log, ExitStack() as stack:
        for side in sides:
            stack.enter_context(side.started(log))
        for number, page in enumerate(pages):
            print(page)
            for side in rotated(sides, number):
                answer = _read_page(side, file_part(pdfs[number]) if side is ours else pictures[number])
                answers[side.name].append(answer)
                tokens = f"{answer.prompt_tokens} tokens in and {answer.tokens} out"
                times = f"{answer.first_token_seconds:.1f} + {answer.decode_seconds:.1f} s"
                print(f"  {side.name}: {tokens}, {times}", flush=True)
    _summarize(answers)


def _drawn(pdf: bytes, processor: Processor) -> Json:
    """Return a message's part with a PNG of the page, as Trifocal draws it."""
    return image_part(data_uri(PdfFile(pdf).draw(1, processor)))


def _read_page(side: Side, page_part: Json) -> Timed:
    with side.turn(), httpx.Client(base_url=side.url, timeout=3600) as http:
        http.post(CHAT_ROUTE, json=chat_body([message("Hello.")], 4)).raise_for_status()  # to warm up
        return ask(http, page_body(page_part))


def _is_same_work(own: Timed, other: Timed) -> bool:
    is_same_prompt = abs(other.prompt_tokens - own.prompt_tokens) <= 2
    is_same_length = abs(other.tokens / own.tokens - 1) <= _LENGTH_TOLERANCE
    return is_same_prompt and is_same_length and not (own.has_loop or other.has_loop)


def _summarize(answers: dict[str, list[Timed]]) -> None:
    print(PAGE.title)
    for name, timed in answers.items():
        report(f"  {name}: first token", [answer.first_token_seconds for answer in timed], "s")
        report(f"  {name}: the rest", [answer.decode_seconds for answer in timed], "s")
        report(f"  {name}: whole", [answer.seconds for answer in timed], "s")
        report(f"  {name}: output", [answer.tokens for answer in timed], "tokens")

    own_sides = [name for name in answers if name.startswith(OURS)]
    peers = [name for name in answers if name not in own_sides]
    for own, peer in product(own_sides, peers):
        pages = zip(answers[own], answers[peer], strict=True)
        leads = [PAGE.lead(ours.seconds, theirs.seconds) for ours, theirs in pages if _is_same_work(ours, theirs)]
        print(f"  {own} and {peer} did the same work on {len(leads)} of {len(answers[own])} pages")
        if leads:
            report(f"  lead on those (target {PAGE.target})", leads, "x")
