"""What the bodies of all dialects are made of."""

import json
from collections.abc import Collection, Mapping, Set
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, create_model, model_validator

from trifocal_router.errors import InvalidRequestError
from trifocal_router.params import Params
from trifocal_router.unknown_fields import log_unknown_fields

T = TypeVar("T")

Json = dict[str, Any]

# Containers that stop at their first bad item. Listing an error for each would take seconds.
Items = Annotated[list[T], Field(fail_fast=True)]
Biases = Annotated[dict[int, float], Field(fail_fast=True)]

_CHARACTERS_PER_TOKEN = 4
_MAX_NAME_CHARACTERS = 256

# Each chooses an adapter in one dialect or command, and so is sent by mistake in the others.
ADAPTER_FIELDS = "model", "adapter_id", "adapter"


class Fields(BaseModel, extra="allow"):
    """An object of a request. A field that it does not declare is refused, has no effect, or is named in the log.

    `refused` has the fields that OpenAI, vLLM or TGI defines, that would change the answer, and that we cannot honour.
    Each has the values that ask for nothing, beside null and what is empty. `harmless` has the others that they define.
    """

    refused: ClassVar[Mapping[str, Collection[Any]]] = {}
    advice: ClassVar[Mapping[str, str]] = {}  # for some that are refused: what to do instead
    harmless: ClassVar[Set[str]] = frozenset()
    kept: ClassVar[Collection[str]] = ()  # undeclared fields that stay in `model_extra`, if they hold a name

    @model_validator(mode="after")
    def _check_undeclared(self) -> Self:
        given = self.model_extra
        if not given:
            return self
        for name in sorted(self.refused.keys() & given.keys()):
            neutral_values = self.refused[name]
            if given[name] not in (None, "", [], {}, *neutral_values):
                exception = "".join(f", except as {json.dumps(value)}" for value in neutral_values)
                advice = f"; {self.advice[name]}" if name in self.advice else ""
                raise InvalidRequestError(f"`{name}` is not supported{exception}{advice}")
        unknown = (name for name in given if name not in self.refused and name not in self.harmless)
        log_unknown_fields(type(self).__name__, unknown)
        kept = {name: given[name] for name in self.kept if isinstance(given.get(name), str)}
        given.clear()
        given.update({name: text for name, text in kept.items() if len(text) <= _MAX_NAME_CHARACTERS})
        return self


class CallerFields(Fields):
    """What the body of every route says of whose turn it takes, and with whom it shares caches."""

    kept = ADAPTER_FIELDS

    user: Any = None
    priority: int | None = None
    cache_salt: str | None = None

    def drop_inputs(self) -> bool:
        """Free all that may be large and that the reply does not need. Return False if it repeats the prompt."""
        self.user = None
        return True


class PromptKeys(BaseModel):
    """The keys that tell which kind a body is, on a route that takes several kinds."""

    inputs: Any = None
    prompt: Any = None
    messages: Any = None


def check_repeats(field: str, characters: int, copies: int, max_answer_tokens: int) -> None:
    """Refuse a request whose reply would repeat its prompts, once in each choice, beyond the limit on its answers."""
    if (copies - 1) * characters > _CHARACTERS_PER_TOKEN * max_answer_tokens:
        raise InvalidRequestError(
            f"`{field}` would repeat the prompt in {copies} choices, which is more than the limit of "
            f"{max_answer_tokens} tokens (--max-answer-tokens)"
        )


def sampling_fields(names: Mapping[str, str]) -> Any:
    """Return a base class for a body, with fields of `Params`. `names` maps the body's name of each to its own.

    Each field has its type in `Params`, and may be null or left out. Its range is checked later, when the body is
    translated, so that a dialect can first apply rules and wording of its own.
    """
    fields: dict[str, Any] = {}
    for body_name, params_name in names.items():
        annotation: Any = Params.model_fields[params_name].annotation
        fields[body_name] = (annotation | None, None)
    return create_model("SamplingFields", __base__=Fields, **fields)
