"""A Docling model's markup is made of special tokens, and must come through all the same."""

import shutil

import pytest

from tests.support.servers import serving
from trifocal import LLM, SamplingParams
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_router.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def docling(idefics, tmp_path_factory):
    """The Idefics3 twin with a `<doctag>` among its special tokens, and that token's id."""
    folder = shutil.copytree(idefics, tmp_path_factory.mktemp("docling"), dirs_exist_ok=True)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text().replace("<row_6_col_6>", "<doctag>"))
    return folder, Tokenizer(Checkpoint(folder)).control_ids["<doctag>"]


def test_markup_is_kept_over_http_unless_the_request_says_otherwise(docling):
    folder, tag_id = docling
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logit_bias": {tag_id: 100}}
    with serving(folder, forked=True) as server:

        def content(**more):
            return server.http.post("/v1/chat/completions", json=body | more).json()["choices"][0]["message"]["content"]

        assert content() == content(skip_special_tokens=False) == "<doctag><doctag>"
        assert content(skip_special_tokens=True) == ""

        # TGI's clients leave out the tokens that are marked as special.
        tokens = []
        for seed in range(100):
            parameters = {"temperature": 100, "seed": seed, "details": True, "max_new_tokens": 100}
            reply = server.http.post("/generate", json={"inputs": "Hi", "parameters": parameters}).json()
            tokens += reply["details"]["tokens"]
            assert "<end_of_utterance>" not in reply["generated_text"]
            if {"<doctag>", "<end_of_utterance>"} <= {token["text"] for token in tokens}:
                break
        assert {token["text"] for token in tokens if token["special"]} == {"<end_of_utterance>"}
        assert any(token["text"] == "<doctag>" for token in tokens)


def test_markup_is_kept_in_python(docling, forked_shards):
    folder, tag_id = docling
    with LLM(folder, device="cpu") as llm:
        (result,) = llm.generate("Hi", SamplingParams(max_tokens=2, logit_bias={tag_id: 100}))
    assert result.outputs[0].text == "<doctag><doctag>"
