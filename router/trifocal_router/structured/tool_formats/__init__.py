"""The formats in which models write tool calls. A new one is a file here, and an entry in `_FORMATS`."""

from trifocal_router.structured.tool_formats.base import ToolFormat
from trifocal_router.structured.tool_formats.hermes import HermesFormat
from trifocal_router.structured.tool_formats.qwen_xml import QwenXmlFormat

DEFAULT_FORMAT = HermesFormat()  # which a grammar imposes on a model whose template has no tools
_FORMATS: list[ToolFormat] = [QwenXmlFormat(), DEFAULT_FORMAT]


def format_asked_for(prompt_text: str) -> ToolFormat | None:
    """Return the format that a template's prompt with tools asks the model to write, if it is a known one."""
    return next((each for each in _FORMATS if each.is_asked_for(prompt_text)), None)
