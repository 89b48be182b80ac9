"""PDFs and multi-page TIFFs in the Python API."""

import base64
from unittest.mock import patch

import pytest
from PIL import Image

from tests.support.documents import file_part, pdf_of, tiff_of
from tests.support.pictures import picture
from trifocal import LLM, SamplingParams
from trifocal_router.intake.documents import opener

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
PICTURES = [picture(1), picture(2, 56, 84), picture(3)]
PDF = pdf_of(["One", "Two", "Three"])


@pytest.fixture(scope="module")
def llm(qwen, forked_shards):
    with LLM(qwen, device="cpu", max_pixels=112 * 140) as llm:
        yield llm


def conversation(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def raw(images, markers=1):
    return {"prompt": MARKER * markers + "What?", "multi_modal_data": {"image": images}}


def results(outputs):
    return [(output.prompt_token_ids, output.outputs[0].cumulative_logprob, output.image_sizes) for output in outputs]


def test_every_form_of_a_part_gives_the_same_page(llm, tmp_path):
    path = tmp_path / "caf\udce9.pdf"
    path.write_bytes(PDF)
    parts = [
        file_part(pdf_of(["Two"])),
        file_part(PDF, pages=2),
        file_part(PDF, pages=2, file_data=base64.b64encode(PDF).decode()),
        file_part(PDF, pages=[2], file_data=PDF),
        file_part(PDF, pages="2", file_data=str(path)),
        {"type": "file", "file": path, "pages": range(2, 3)},
        {"type": "file", "file": f"{path}#page=2"},
        {"type": "image", "image": PDF, "pages": 2},
        {"type": "image_url", "image_url": {"url": str(path), "pages": 2}},
    ]
    first, *others = results(llm.chat([conversation(part) for part in parts], GREEDY))
    assert others == [first] * len(others)
    assert results(llm.chat(conversation(file_part(PDF, pages=1)), GREEDY)) != [first]


def test_one_marker_stands_for_a_document(llm, tmp_path):
    path = tmp_path / "a.tif"
    path.write_bytes(tiff_of(PICTURES))
    documents = [raw(path), raw(path.read_bytes()), raw([{"url": path, "pages": "1-2"}, f"{path}#page=3"], markers=2)]
    assert results(llm.generate(documents, GREEDY)) == results(llm.generate(raw(PICTURES, markers=3), GREEDY)) * 3


def test_a_pil_image_of_a_tiff_is_one_page(llm, tmp_path):
    path = tmp_path / "a.tif"
    path.write_bytes(tiff_of(PICTURES))
    with Image.open(path) as image:
        assert results(llm.generate(raw(image), GREEDY)) == results(llm.generate(raw(PICTURES[0]), GREEDY))


def test_a_file_may_be_named_like_a_fragment(llm, tmp_path):
    (tmp_path / "a#page=2").write_bytes(PDF)
    (output,) = llm.generate(raw(tmp_path / "a#page=2"), GREEDY)
    assert len(output.image_sizes) == 3


@pytest.mark.parametrize("as_path", [False, True])
def test_a_prompt_for_each_page_does_not_hash_the_file_each_time(llm, tmp_path, as_path):
    pages = [picture(seed) for seed in range(8)]
    path = tmp_path / "a.tif"
    path.write_bytes(tiff_of(pages))
    source = path if as_path else path.read_bytes()
    with patch.object(opener, "digest_of", side_effect=opener.digest_of) as digest_of:
        outputs = llm.generate([raw({"url": source, "pages": page}) for page in range(1, 9)], GREEDY)
    assert digest_of.call_count == 2
    assert results(outputs) == results(llm.generate([raw(page) for page in pages], GREEDY))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (raw({"url": PDF, "pages": 4}), "it has 3 pages"),
        (raw({"url": PDF, "page": 1}), r"\['page'\] is not supported"),
        (raw({"url": PDF[:100], "pages": 1}), "damaged"),
        (raw(PDF, markers=0), "0 image markers"),
        (conversation({"type": "file", "file": {"file_id": "file-abc"}}), "file_id` is not supported"),
        (conversation({"type": "file", "file": {}}), "file_data"),
    ],
)
def test_a_refusal_names_the_input(llm, prompt, message):
    with pytest.raises(ValueError, match=f"input [01]: .*{message}"):
        llm.generate([prompt, prompt], GREEDY)
