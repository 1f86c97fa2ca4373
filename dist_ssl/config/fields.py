"""Field types shared by the sections. YAML reaches them as text; the field decides the type."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_CLASS_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Unquoted(str):
    """A YAML scalar without quotes, which may be a number where no field type says otherwise."""


def names_a_class(name: str) -> bool:
    return _CLASS_NAME.fullmatch(name) is not None


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", location) is not None


def _whole_number(value: Any) -> Any:
    if not (isinstance(value, str) and NUMBER.fullmatch(value)):
        return value
    if re.fullmatch(r"\d{1,3}\.\d{3}", value):
        raise ValueError("write a whole number with no point or separator")
    number = Decimal(value)
    return int(number) if number == int(number) else value


def _guess_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if NUMBER.fullmatch(value):
        return float(value) if re.search("[.eE]", value) else int(value)
    return {"true": True, "false": False}.get(value.lower(), str(value))


def absolute(location: str) -> str:
    """Paths are stored whole, so that a saved config works from any working folder."""
    if not location.strip():
        raise ValueError("it is empty")
    if location.startswith("pipe:"):
        raise ValueError(
            "pipe: sources run a shell command and are not supported. "
            "Give the URL itself, such as s3://bucket/shard-{000..099}.tar"
        )
    location = location.removeprefix("file://")
    return location if is_url(location) else os.path.abspath(os.path.expanduser(location))


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[str, AfterValidator(absolute)]
Sources = Annotated[list[Location], BeforeValidator(_as_list), Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_guess_types)]
