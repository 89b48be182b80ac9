"""The stage of intake in which each document becomes its pages."""

from collections.abc import Sequence
from functools import partial

from trifocal_models.processor import Processor
from trifocal_router.document import has_pages
from trifocal_router.fairness.budget import Account
from trifocal_router.fairness.workers import Workers
from trifocal_router.intake.costs import prompt_seconds
from trifocal_router.intake.documents.expansion import expanded
from trifocal_router.intake.documents.opener import DocumentFoundError, DocumentOpener, page_items, pages_of
from trifocal_router.intake.limits import check_page_count
from trifocal_router.intake.media.clock import DecodeClock, Subject
from trifocal_router.request import InputPrompt


class PageStage:
    """Replaces the documents of one body's prompts by their pages, which count together against --max-images."""

    def __init__(self, opener: DocumentOpener, processor: Processor, workers: Workers, max_images: int) -> None:
        self._opener = opener
        self._processor = processor
        self._workers = workers
        self._max_images = max_images

    async def split(
        self,
        prompts: Sequence[InputPrompt],
        clocks: Sequence[DecodeClock],
        files: Account,
        refuses_documents: bool = False,
    ) -> list[InputPrompt]:
        """Return fetched prompts with an image for each chosen page. Nothing is rendered or decoded yet."""
        image_count = sum(len(prompt.media) for prompt in prompts)
        split_prompts = []
        for prompt, clock in zip(prompts, clocks, strict=True):
            documents = await self._opener.open_all(prompt.media, files, clock)
            groups = []
            for subject, document in zip(Subject.of_each(prompt.media), documents, strict=True):
                pages = pages_of(subject, document)
                if refuses_documents and document and has_pages(document):
                    raise DocumentFoundError(document)
                image_count += sum(map(len, pages)) - 1
                check_page_count(image_count, self._max_images)
                groups.append(page_items(subject.item, document, pages))
            if any(documents):
                expand = partial(expanded, prompt, groups, self._processor)
                prompt = await self._workers.run(files.ticket, prompt_seconds(prompt), expand)
            split_prompts.append(prompt)
        return split_prompts
