"""The fields that offer tools: OpenAI's, its older ones for functions, and TGI's."""

from typing import Any, Literal

from pydantic import Field

from trifocal_router.api.fields import Fields, Items, Json
from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.tools import Tools


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for `parameters`
    strict: bool | None = None

    def for_template(self) -> Json:
        if self.parameters and self.arguments and self.parameters != self.arguments:
            raise InvalidRequestError(f"`arguments` and `parameters` of the tool {self.name!r:.100} differ; give one")
        parameters = self.arguments or self.parameters
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ToolFields(Fields):
    tools: Items[Tool] | None = None
    tool_choice: Tool | AllowedToolsChoice | str | None = None
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = None
    functions: Items[Function] | None = None
    function_call: Function | str | None = None

    @property
    def uses_functions(self) -> bool:
        """Whether the request has the older fields, and so expects one `function_call` in the reply."""
        return self.functions is not None and not self.tools

    def offered_tools(self) -> Tools | None:
        """Return the tools as the request's choice offers them, or None if the model is to see none."""
        if self.tools and self.functions:
            raise InvalidRequestError("`functions` and `tools` cannot be combined; give one of them")
        functions = self.functions or [tool.function for tool in self.tools or ()]
        mode, chosen_names = self._choice()
        if mode == "none" or (mode == "auto" and not functions and not chosen_names):
            return None

        offered = [function.for_template() for function in functions]
        chosen = self._tools_named(chosen_names, offered) if chosen_names else offered
        if not chosen:
            raise InvalidRequestError(f"`{self._choice_field}` is 'required', but `tools` has no such function")
        parallel = self.parallel_tool_calls is not False and mode != "one" and not self.uses_functions
        if mode == "auto":
            strict_names = frozenset(function.name for function in functions if function.strict)
            return Tools(chosen, parallel=parallel, strict_names=strict_names, prompt=self.tool_prompt)
        return Tools(offered, required=chosen, parallel=parallel, prompt=self.tool_prompt)

    def drop_tools(self) -> None:
        self.functions = [] if self.uses_functions else None  # the reply still needs to know
        self.tools = None
        self.tool_choice = None
        self.tool_prompt = None
        self.function_call = None

    @property
    def _choice_field(self) -> str:
        return "function_call" if self.function_call else "tool_choice"

    def _choice(self) -> tuple[str, list[str]]:
        """Return how many calls there must be (none, auto, required or one), and of which tools if not of all."""
        if self.tool_choice and self.function_call and self.tool_choice != self.function_call:
            raise InvalidRequestError("`function_call` and `tool_choice` cannot be combined; give one of them")
        match getattr(self, self._choice_field):
            case None:
                return "auto", []
            case "none" | "auto" | "required" as mode:
                return mode, []
            case AllowedToolsChoice(allowed_tools=allowed):
                return allowed.mode, [tool.function.name for tool in allowed.tools]
            case Tool(function=Function(name=name)) | Function(name=name):
                return "one", [name]
            case name:  # TGI takes a bare name
                return "one", [name]

    def _tools_named(self, names: list[str], offered: list[Json]) -> list[Json]:
        by_name = {tool["function"]["name"]: tool for tool in reversed(offered)}
        for name in names:
            if name not in by_name:
                offering = "functions" if self.uses_functions else "tools"
                raise InvalidRequestError(
                    f"`{self._choice_field}` names {name!r:.100}, but `{offering}` has no such function"
                )
        return [by_name[name] for name in dict.fromkeys(names)]
