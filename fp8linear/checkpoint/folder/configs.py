"""Checking JSON against a pydantic schema."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ...errors import Error

Size = Annotated[int, Field(gt=0, strict=True)]
Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], data: object, cure: str) -> Schema:
    """`data` as a `schema`, or a one-line `Error` that names the first bad key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "the top level"
        found = "" if fault["type"] == "missing" else f", found {fault['input']!r:.60}"
        raise Error(f"{key}: {fault['msg'].lower()}{found}; {cure}") from None
