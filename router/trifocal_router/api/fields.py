"""Containers for request bodies that stop at their first bad item. Listing an error for each would take seconds."""

from typing import Annotated, TypeVar

from pydantic import FailFast

T = TypeVar("T")

Items = Annotated[list[T], FailFast()]
Biases = Annotated[dict[int, float], FailFast()]
