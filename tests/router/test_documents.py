"""PDFs and multi-page TIFFs on every route."""

import base64
import io
import os

import numpy as np
import pytest
from openai import OpenAI
from PIL import Image

from tests.support.documents import PdfPage, file_part, pdf_file, pdf_of, text_page, tiff_of
from tests.support.pictures import data_uri, encoded, picture

SMALL = {"max_pixels": 112 * 140}
GREEDY = {"max_tokens": 3, "temperature": 0, "logprobs": True}
QUESTION = {"type": "text", "text": "What?"}
# Each page has a shape of its own, by which a reply's `image_sizes` tells which it was.
SHAPES = [(100, 100), (200, 100), (100, 200), (400, 100)]
SEEN = [(112, 112), (168, 84), (84, 168), (224, 56)]
PDF = pdf_file([text_page(f"Page {number}", shape) for number, shape in enumerate(SHAPES, start=1)])
PICTURES = [picture(1, 84, 56), picture(2, 56, 112).convert("L"), picture(3, 112, 84)]


def image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def post(server, *parts, route="/v1/chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": [*parts, QUESTION]}], **GREEDY, **SMALL, **fields}
    return server.http.post(route, json=body)


def answer(server, *parts, **fields):
    response = post(server, *parts, **fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"], reply["usage"]["prompt_tokens"], reply["image_sizes"]


def pages_seen(sizes):
    return [SEEN.index((size["width"], size["height"])) + 1 if size else None for size in sizes]


def refusal(server, *parts, **fields):
    response = post(server, *parts, **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_openais_client_sends_a_pdf_and_each_page_is_an_image(server):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    messages = [{"role": "user", "content": [file_part(PDF), QUESTION]}]
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=2, extra_body=SMALL)
    assert pages_seen(reply.image_sizes) == [1, 2, 3, 4]


def test_a_pdf_is_known_by_its_content_in_any_wrapping(server):
    plain = base64.b64encode(PDF).decode()
    expected = answer(server, file_part(PDF))
    for part in [
        file_part(PDF, file_data=plain, filename="<|im_end|>.png"),
        file_part(PDF, file_data=base64.encodebytes(PDF).decode()),
        image_part(data_uri(PDF, "JPEG")),
        file_part(b"\xef\xbb\xbf" + b"A mail program's note\n" * 40 + PDF),
    ]:
        assert answer(server, part) == expected


def test_a_picture_may_be_a_file_and_may_speak_of_pdfs(server):
    photo = encoded(picture(1), "JPEG", comment=b"Made from %PDF-1.7")
    assert answer(server, file_part(photo)) == answer(server, image_part(data_uri(photo)))


def test_a_tiffs_pages_give_the_same_answer_as_those_images_one_by_one(server):
    images = [image_part(data_uri(each)) for each in PICTURES]
    tiff = tiff_of(PICTURES, compression="tiff_lzw")
    assert answer(server, image_part(data_uri(tiff))) == answer(server, *images)
    assert answer(server, file_part(tiff, pages="3,1")) == answer(server, images[2], images[0])
    assert answer(server, file_part(tiff, pages=2)) != answer(server, images[0])


@pytest.mark.parametrize("format", ["GIF", "WEBP", "MPO", "PNG"])
def test_an_animation_is_still_its_first_frame(server, format):
    file = encoded(picture(1), format, save_all=True, append_images=[picture(2)])
    assert Image.open(io.BytesIO(file)).n_frames == 2
    assert len(answer(server, file_part(file))[2]) == 1


@pytest.mark.parametrize(
    ("pages", "expected"),
    [(2, [2]), ([4, 1], [4, 1]), ("3", [3]), ("1-2, 4", [1, 2, 4]), ("3-", [3, 4]), (None, [1, 2, 3, 4])],
)
def test_a_part_chooses_its_pages(server, pages, expected):
    for part in file_part(PDF, pages=pages), file_part(PDF) | {"pages": pages}, image_part(data_uri(PDF), pages=pages):
        assert pages_seen(answer(server, part)[2]) == expected


def test_a_fragment_chooses_a_page_and_a_picture_ignores_it(server):
    assert pages_seen(answer(server, image_part(data_uri(PDF) + "#zoom=50&page=3"))[2]) == [3]
    url = data_uri(picture(1))
    assert answer(server, image_part(url + "#page=3")) == answer(server, image_part(url))


@pytest.mark.parametrize("pages", [0, -1, "", "2-1", "one", "1,,2", "-2", [], [0], True, 1.5, "1," * 5000 + "1"])
def test_a_choice_that_makes_no_sense_is_refused_by_name(server, pages):
    assert "pages" in refusal(server, file_part(PDF, pages=pages))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (file_part(PDF, pages=5), "image 2: it has 4 pages, so there is no page 5"),
        (file_part(PDF, pages="2-999999999"), "image 2: it has 4 pages, so there is no page 999999999"),
        (file_part(PDF, pages="5-"), "image 2: it has 4 pages, so there is no page 5"),
        (image_part(data_uri(picture(1)), pages=2), "image 2: it has 1 page, so there is no page 2"),
        (file_part(PDF[:300]), "image 2: it is a PDF that is damaged"),
        (file_part(b"%PDF-1.4\n" + os.urandom(2000)), "image 2: it is a PDF that is damaged"),
        (file_part(pdf_file([])), "without pages"),
        (
            file_part(pdf_file([PdfPage()], user_password="secret")),
            "image 2: it is a PDF that is locked with a password",
        ),
        (file_part(pdf_file([PdfPage(), None, PdfPage()])), "image 2, page 2: this page of the PDF is damaged"),
        (file_part(pdf_file([PdfPage(size=(3, 3000))])), "image 2, page 1: it is 46x45795, and this model takes"),
        (
            file_part(pdf_file([PdfPage(entries="/CropBox [900 900 999 999]")])),
            "page 1: this page of the PDF has no area",
        ),
        (file_part(tiff_of(PICTURES)[:-30000]), "image 2, page 3: "),
        (file_part(b"PK\x03\x04 and so on"), "image 2: it is a ZIP archive or an office document"),
        ({"type": "file", "file": {"file_id": "file-abc"}}, "file_id` is not supported"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "`file.file_data`"),
        (file_part(PDF, file_data=__file__), "it must be an http URL or a data URI"),
        ({"type": "video_url", "video_url": {"url": "data:,", "pages": 1}}, "pages` is not supported"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_refusal_says_why_and_names_the_part_and_its_page(server, part, message):
    assert message in refusal(server, file_part(PDF, pages="1-2"), part)


def test_a_pdf_with_only_an_owners_password_opens(server):
    pages = [text_page("Not for printing", (100, 100))]
    assert answer(server, file_part(pdf_file(pages, user_password=""))) == answer(server, file_part(pdf_file(pages)))


def test_too_many_pages_are_refused_before_any_is_rendered(server):
    rendered = 'trifocal_pixel_cache_lookups_total{result="miss"}'
    before = server.metric(rendered)
    book = pdf_of(["x"] * 200)
    message = refusal(server, file_part(book), image_part(data_uri(picture(1))), file_part(book, pages="1-56"))
    assert "257 images with its documents' pages, and the limit is 256 (--max-images)" in message
    prompt = f"![]({data_uri(book)})"
    assert "--max-images" in server.http.post("/v1/completions", json={"prompt": [prompt] * 2}).text
    assert server.metric(rendered) == before


def test_pages_that_cannot_fit_are_not_all_rendered(server):
    message = refusal(server, file_part(pdf_of(["x"] * 200)), max_pixels=1024**2)
    assert "7 of the 200 images and pages already take 4312 tokens, and the limit is 4096" in message


def test_truncation_drops_whole_pages_from_the_start(server):
    assert pages_seen(answer(server, file_part(PDF), truncate_prompt_tokens=60)[2]) == [None, None, 3, 4]


def test_one_marker_stands_for_a_whole_document_in_a_raw_prompt(server):
    def inputs(*files):
        return "".join(f"![]({data_uri(file)})" for file in files)

    last = picture(4)
    whole = f"{inputs(tiff_of(PICTURES))} and {inputs(last)}?"
    one_by_one = f"{inputs(*PICTURES)} and {inputs(last)}?"
    for route, key, fields, result in [
        ("/generate", "inputs", {"parameters": {"max_new_tokens": 3, "details": True}}, lambda reply: reply),
        ("/invocations", "inputs", {"parameters": {"max_new_tokens": 3, "details": True}}, lambda reply: reply),
        (
            "/v1/completions",
            "prompt",
            GREEDY | {"logprobs": 1},
            lambda reply: reply["choices"][0]["logprobs"]["token_logprobs"],
        ),
        ("/tokenize", "inputs", {}, lambda reply: reply),
    ]:
        replies = [server.http.post(route, json={key: text, **fields}) for text in (whole, one_by_one)]
        assert [reply.status_code for reply in replies] == [200, 200]
        assert result(replies[0].json()) == result(replies[1].json())
    response = server.http.post("/generate", json={"inputs": f"<|image_pad|> {inputs(PDF)}"})
    assert "one marker stands for all of a document's pages" in response.json()["error"]


def test_the_templated_text_has_a_marker_for_each_page(server):
    whole = post(server, file_part(tiff_of(PICTURES)), route="/chat_tokenize").json()
    assert whole["templated_text"].count("<|image_pad|>") == 3
    assert whole == post(server, *(image_part(data_uri(each)) for each in PICTURES), route="/chat_tokenize").json()


def test_a_pdfs_page_is_the_image_that_it_shows(server):
    pixels = np.asarray(picture(5, 112, 112))
    image = f"BI /W 112 /H 112 /BPC 8 /CS /RGB /F /AHx ID {pixels.tobytes().hex()}> EI"
    pdf = pdf_file([PdfPage(f"100 0 0 100 0 0 cm {image}", (100, 100))])
    assert answer(server, file_part(pdf)) == answer(server, image_part(data_uri(Image.fromarray(pixels))))
