"""What drafts gain on pages of documents.

Two servers take turns, one of them with `--speculate 0`. They must give the same tokens.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import NamedTuple

import httpx

from bench.debian_pages import PAGES
from bench.figures import report, report_ratio, rotated
from bench.page_requests import DOCLING, Timed, ask, page_body
from bench.sides import SERVE, Side
from bench.workload import Json
from tests.support.documents import file_part
from trifocal_models.loading.hub import find_checkpoint


class Pair(NamedTuple):
    drafting: Side
    plain: Side

    def ask(self, bodies: Sequence[Json], turn: int) -> tuple[list[Timed], list[Timed]]:
        """Send the requests at once to each server in turn, and return both servers' answers."""
        answers = {}
        for side in rotated(self, turn):
            with side.turn(), httpx.Client(base_url=side.url, timeout=3600) as http, ThreadPoolExecutor(16) as clients:
                answers[side] = list(clients.map(lambda body: ask(http, body), bodies))
        drafted, plain = answers[self.drafting], answers[self.plain]
        if [answer.text for answer in drafted] != [answer.text for answer in plain]:
            sys.exit("Drafts have changed an answer.")
        return drafted, plain

    def drafting_total(self, metric: str) -> float:
        """Return the sum of a metric's series in the server that drafts."""
        with self.drafting.turn():
            lines = httpx.get(f"{self.drafting.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))


def one_by_one(rounds: int) -> None:
    """Read pages one at a time. After the first round the prompt is cached, which changes nothing of the decoding."""
    with _servers(DOCLING) as pair:
        for kind, listed in PAGES.items():
            drafted_seconds = [0.0] * rounds
            plain_seconds = [0.0] * rounds
            tokens = 0
            accepted_before = pair.drafting_total("trifocal_accepted_draft_tokens_total")
            for number, page in enumerate(listed):
                ratios = []
                body = page_body(file_part(page.as_pdf()))
                for each in range(rounds):
                    (drafted,), (plain,) = pair.ask([body], turn=number + each)
                    drafted_seconds[each] += drafted.decode_seconds
                    plain_seconds[each] += plain.decode_seconds
                    ratios.append(plain.decode_seconds / drafted.decode_seconds)
                    if each == 0:
                        first_token = f"first token after {drafted.first_token_seconds:.1f} s"
                if drafted.has_loop:
                    print(f"  The model loops on {page}, which flatters the figures.")
                tokens += drafted.tokens - 1
                print(f"  {page}: {drafted.tokens} tokens, {first_token}, {median(ratios):.2f} x", flush=True)
            accepted = (pair.drafting_total("trifocal_accepted_draft_tokens_total") - accepted_before) / rounds
            report(f"{kind}: tokens a step", [tokens / (tokens - accepted)])
            report(f"{kind}: decoding with --speculate 0", [tokens / each for each in plain_seconds], "tokens/s")
            report(f"{kind}: decoding with drafts", [tokens / each for each in drafted_seconds], "tokens/s")
            report_ratio(f"{kind}: faster by", plain_seconds, drafted_seconds)


def all_at_once(rounds: int) -> None:
    """Send all the pages that have text at once, as a batch job does. The time includes the prompts."""
    files = [file_part(page.as_pdf()) for kind in ("Prose", "Tables") for page in PAGES[kind]]
    with _servers(DOCLING) as pair:
        results = [
            pair.ask([page_body(file) | {"cache_salt": str(turn)} for file in files], turn) for turn in range(rounds)
        ]
    drafted = [_last_end(answers) / len(files) for answers, _ in results]
    plain = [_last_end(answers) / len(files) for _, answers in results]
    report(f"{len(files)} pages at once, with --speculate 0", plain, "s a page")
    report(f"{len(files)} pages at once, with drafts", drafted, "s a page")
    report_ratio(f"{len(files)} pages at once: faster by", plain, drafted)


@contextmanager
def _servers(model_id: str) -> Iterator[Pair]:
    folder = find_checkpoint(model_id).folder
    pair = Pair(Side("drafting", SERVE, folder), Side("plain", f"{SERVE} --speculate 0", folder))
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log, ExitStack() as running:
        for side in pair:
            running.enter_context(side.started(log))
        yield pair


def _last_end(answers: Sequence[Timed]) -> float:
    return max(answer.seconds for answer in answers)
