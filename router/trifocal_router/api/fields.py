"""What the bodies of both dialects are made of."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, create_model

from trifocal_router.errors import InvalidRequestError
from trifocal_router.params import Params

T = TypeVar("T")

Json = dict[str, Any]

# Containers that stop at their first bad item. Listing an error for each would take seconds.
Items = Annotated[list[T], Field(fail_fast=True)]
Biases = Annotated[dict[int, float], Field(fail_fast=True)]

_CHARACTERS_PER_TOKEN = 4


class CallerFields(BaseModel):
    """What the body of every route says of whose turn it takes."""

    user: Any = None
    priority: int | None = None

    def drop_inputs(self) -> bool:
        """Free all that may be large and that the reply does not need. Return False if it repeats the prompt."""
        self.user = None
        return True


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
    return create_model("SamplingFields", **fields)
