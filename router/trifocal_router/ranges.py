"""Checks that a number is in its range, and words the refusal the same way for every field."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from types import NoneType
from typing import Any, get_args

from pydantic import GetCoreSchemaHandler, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from trifocal_router.errors import InvalidRequestError


@dataclass(frozen=True)
class Range:
    """The values that a number may have, both ends included.

    As in `Annotated[int | None, Range(1)]`, it has pydantic check a field of ints or floats.
    """

    low: float
    high: float = math.inf
    allow_zero: bool = True

    def check(self, name: str, value: Any, kind: type) -> Any:
        """Return the value as a plain `kind`, which is int or float, or refuse it under the field's name.

        Python callers pass NumPy's numbers and worse. Only plain ones go on, so that no later stage can trip.
        """
        number = _plain_number(value, kind)
        if number is None or number == math.inf or not self.low <= number <= self.high:
            noun = "an integer" if kind is int else "a number"
            bounds = f"of at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"
            raise InvalidRequestError(f"`{name}` must be {noun} {bounds}. Given: {value!r}")
        if number == 0 and not self.allow_zero:
            raise InvalidRequestError(f"`{name}` must be greater than 0")
        return number

    def __get_pydantic_core_schema__(self, annotation: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        kinds = get_args(annotation) or (annotation,)
        kind = int if int in kinds else float

        def validate(value: Any, info: ValidationInfo) -> Any:
            return self.check(str(info.field_name), value, kind)

        schema = core_schema.with_info_plain_validator_function(validate)
        return core_schema.nullable_schema(schema) if NoneType in kinds else schema


def _plain_number(value: Any, kind: type) -> float | None:
    """Return the value as a `kind`, or None if it is no such number. A bool is none, and a float is no int."""
    if isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            return kind(value)
    return None
