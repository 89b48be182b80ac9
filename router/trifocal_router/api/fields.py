"""Containers for request bodies that stop at their first bad item. Listing an error for each would take seconds."""

from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
Biases = Annotated[dict[int, float], Field(fail_fast=True)]
