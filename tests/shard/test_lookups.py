"""What a row guesses, with a real vocabulary."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLTokenizer

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto import generate_pb2 as pb
from trifocal_router.intake.draft_sources import with_draft_sources
from trifocal_router.intake.pieces import Prompt
from trifocal_router.text.tokenizer import Tokenizer
from trifocal_shard.speculation import guesser
from trifocal_shard.speculation.text_lookup import ByteTokenizer
from trifocal_shard.state.group import RowGroup

TEXT = (
    "The lighthouse stands on a rock, two miles from the harbour. Its keeper rows over every second Monday. "
    "In winter the crossing may take all morning, and nobody else is willing to make it."
)


@pytest.fixture(scope="module")
def guess(smolvlm_as_published):
    """Returns a function that gives the text and the sources of the next guesses after an answer's beginning."""
    tokenizer = Tokenizer(Checkpoint(smolvlm_as_published))
    byte_tokenizer = ByteTokenizer(LLTokenizer(tokenizer.as_json(), slices=[]))

    def guess(answer, count=3, prompt="Hello", prediction=None, page=None, at_once=False):
        ids = np.array(tokenizer.encode(prompt), np.int32)
        positions = np.zeros((3, len(ids)), np.int32)
        sources = with_draft_sources(Prompt(ids, positions, [], text_layers=[page or ""]), prediction).draft_sources
        request = pb.NewRequest(prompt=ids.tobytes(), position_ids=positions.tobytes(), draft_sources=sources)
        follower = guesser.Guesser(RowGroup(request), byte_tokenizer)
        generated = tokenizer.encode(answer)
        for length in range(len(generated) if at_once else 0, len(generated) + 1):
            follower.follow(generated[:length])

        draft_ids, sources = [], set()
        guesses = follower.guesses(draft_ids)
        while len(draft_ids) < count and (next_guess := next(guesses)):
            draft_ids.append(next_guess.token_id)
            sources.add(pb.DraftSource.Name(next_guess.source).removeprefix("DRAFT_SOURCE_").lower())
        return tokenizer.decode(draft_ids), sources

    return guess


def test_each_source_is_drafted_from_and_named(guess):
    assert guess("The lighthouse stands", prediction=TEXT) == (" on a rock", {"prediction"})
    assert guess("The lighthouse stands", page=TEXT) == (" on a rock", {"text_layer"})
    assert guess("It says: The lighthouse stands", prompt=TEXT) == (" on a rock", {"prompt"})
    assert guess(f"{TEXT} The lighthouse stands") == (" on a rock", {"answer"})
    assert guess("The lighthouse stands") == ("", set())


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("The lighthouse stands on a cliff, two miles", " from the harbour"),
        ("The lighthouse stands on a very large rock", ", two miles"),
        ("The lighthouse stands on rock", ", two miles"),
        ("The lighthouse stands on a rock. In winter the", " crossing may take"),
        ("In winter the crossing may take all morning. Its keeper", " rows over every"),
        ("Certainly! Here is what the page says. The lighthouse", " stands on a"),
        ("The lighthouse stands on a rock ,two miles", " from the harbour"),
    ],
    ids=["replaced", "inserted", "left out", "skips ahead", "goes back", "a preface", "other spaces"],
)
def test_the_place_is_found_again(guess, answer, expected):
    assert guess(answer, prediction=TEXT)[0] == expected


def test_a_row_that_resumes_far_into_its_answer_finds_its_place(guess):
    numbered = " ".join(f"Rule {number} is short." for number in range(100)) + " " + TEXT
    answer = numbered[: numbered.index(" rows over")]
    assert guess(answer, prediction=numbered, at_once=True)[0] == " rows over every"


def test_a_pages_lines_hyphens_ligatures_and_quotes_are_drafted_as_a_model_reads_them(guess):
    page = "We saw the\r\nlight\ufffehouse, \N{LATIN SMALL LIGATURE FI}rst called \u201cOld Tom\u201d."
    assert guess("We saw", count=20, page=page)[0].startswith(' the lighthouse, first called "Old Tom".')


def test_a_row_learns_that_a_word_after_a_tag_has_no_space(guess):
    cells = ["apple", "brown", "chair", "dance", "eagle", "forest", "garden", "house", "island"]
    answer = "".join(f"{cell}<image>" for cell in cells[:-1])
    assert guess(answer, count=1, page=" ".join(cells))[0] == "is"


def test_a_predictions_special_tokens_and_indents_are_drafted(guess):
    prediction = "if ready:\n        go()<image>done"
    assert guess("if ready", count=12, prediction=prediction)[0].startswith(prediction.removeprefix("if ready"))


def test_a_form_is_followed_across_the_values_that_differ(guess):
    answer = "The city of Rome lies in Italy and has a river. The city of Paris lies in France"
    assert guess(answer)[0] == " and has a"


def test_a_draft_goes_round_a_loop_more_than_once(guess):
    assert guess("one two three" + " one two three" * 5, count=9)[0] == " one two three" * 3


def test_a_long_text_is_seldom_searched_whole_and_a_distant_place_is_still_found(guess):
    long_text = "a" * 200_000 + TEXT
    scanned = []

    class Text(bytes):
        def find(self, part, start, stop):
            scanned.append(min(stop, len(self)) - start)
            return super().find(part, start, stop)

    def with_counted_text(text, *more, usual=guesser.TextLookup):
        return usual(Text(text), *more)

    with patch.object(guesser, "TextLookup", with_counted_text):
        guess(" one two three" * 100, count=32, prediction=long_text)
    assert 200_000 < sum(scanned) < 332 * 20_000
    assert guess(TEXT[: TEXT.index(" and nobody")], prediction=long_text)[0] == " and nobody else"


@given(st.text(), st.text(), st.text(max_size=8))
def test_any_text_can_be_followed(guess, start, rest, other):
    guess(start + other, count=5, prediction=start + rest + "\ud800", page=rest + start)
    text, _ = guess("Once upon a time", count=1, prediction="Once upon a time" + rest)
    assert bool(text) == bool(rest)
