"""`strict` tools, whose calls fit their schemas even where the model may also answer with text."""

import pytest
from llguidance import LLTokenizer
from tokenizers import AddedToken, Tokenizer

from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_proto.grammars import compile_grammar
from trifocal_router.api.openai.request import ChatBody
from trifocal_router.options import Options
from trifocal_router.structured.constraint import grammar_of
from trifocal_router.text.tokenizer import Tokenizer as OurTokenizer

FLAG = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("added_tokens", [[], ["<tool_call>", "</tool_call>", "</think>"]], ids=["spelled", "tokens"])
def test_any_text_is_allowed_but_no_call_that_breaks_a_strict_schema(qwen, added_tokens):
    ours = OurTokenizer(Checkpoint(qwen))
    backend = Tokenizer.from_str(ours.as_json())
    backend.add_tokens([AddedToken(token, normalized=False) for token in added_tokens])
    vocabulary = LLTokenizer(backend.to_str(), eos_token=ours.eos_token_ids)

    def encode(text):
        return backend.encode(text).ids

    def request(strict):
        functions = [{"name": "switch", "parameters": FLAG, "strict": strict}, {"name": "loose", "parameters": FLAG}]
        body = ChatBody(messages=[{"role": "user", "content": "Hi"}], tools=[{"function": f} for f in functions])
        return body.to_request({})

    def is_allowed(answer):
        matcher = compile_grammar(vocabulary, request(strict=True).prompt.tools.grammar(encode, 9))
        assert not matcher.is_error(), matcher.get_error()
        for token_id in [*encode(answer), ours.eos_token_ids[0]]:
            if not int.from_bytes(matcher.compute_bitmask(), "little") >> token_id & 1:
                return False
            matcher.consume_token(token_id)
        return not matcher.is_error()

    sound = call("switch", '{"on": true}')
    for answer in "", "Hm.</think>\nNo call: 1 < 2, 네.", f"Well.\n{sound}\n{sound} Done.", call("loose", '{"x": 1}'):
        assert is_allowed(answer), answer
    for answer in call("switch", '{"on": 1}'), call("switch", "{}"), call("other", "{}"), f"Well. {sound[:30]}":
        assert not is_allowed(answer), answer
    assert grammar_of(request(strict=True), Options(), ours) and not grammar_of(request(strict=False), Options(), ours)
