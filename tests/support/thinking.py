"""Twins whose templates have thoughts, and tool calls in tags as Qwen3.5's has."""

import json
import shutil

TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]  # tokens, but no special ones

_TURNS = r"""
{%- macro shown(content) %}
  {%- if content is string %}{{ content }}{% else %}
    {%- for part in content %}
      {{- part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}
{%- if tools %}
  {{- '<|im_start|>system\n' + tools | tojson + '\nCall as <tool_call><function=f><parameter=p><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<think>\n' + message.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- shown(message.content) }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
    {%- for name, value in call.function.arguments | items %}
      {{- '<parameter=' + name + '>\n' }}
      {{- value | tojson if value is iterable and value is not string else value }}
      {{- '\n</parameter>\n' }}
    {%- endfor %}
    {{- '</function>\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
"""
_OPEN = r"'<think>\n'"
_CLOSED = r"'<think>\n\n</think>\n\n'"
_OPENINGS = {
    "by default": f"{_CLOSED} if enable_thinking is false else {_OPEN}",
    "on request": f"{_OPEN} if enable_thinking is true else {_CLOSED}",
    "always": _OPEN,
    "if the model likes": "''",
}


def template(thinks):
    opening = r"{{ '<|im_start|>assistant\n' }}{{ " + _OPENINGS[thinks] + " }}"
    return _TURNS + "{%- if add_generation_prompt %}" + opening + "{% endif %}"


def write_thinking_twin(twin, folder, source):
    """Copy a Qwen twin, with a template's source, and with the tags in its spare rows."""
    shutil.copytree(twin, folder, dirs_exist_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = config["added_tokens_decoder"]
    for token_id, tag in enumerate(TAGS, start=max(map(int, added)) + 1):
        added[str(token_id)] = {"content": tag, "special": False, "normalized": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    return folder
