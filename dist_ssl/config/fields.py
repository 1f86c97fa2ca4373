"""Field types shared by the sections. YAML reaches them as text; the field decides the type."""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WrapValidator,
)

from dist_ssl.errors import UserError

NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_CLASS_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+")
_DINOV2 = r"facebook/dinov2-(with-registers-)?(small|base|large|giant)[\w-]*"
# Past this, a number overflows float32 or a count of steps.
_LARGEST = 1e30
_NO_URLS = "must be on a disk, not at a URL. Use a local or mounted folder"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Unquoted(str):
    """A YAML scalar without quotes, which may be a number where no field type says otherwise."""


def names_a_class(name: str) -> bool:
    return _CLASS_NAME.fullmatch(name) is not None


def architecture_of(backbone: str) -> str:
    """timm's name for the network of a model of transformers. Other names stay as they are."""
    if found := re.fullmatch(_DINOV2, backbone):
        registers, size = found.groups()
        return f"timm/vit_{size}_patch14{'_reg4' if registers else ''}_dinov2"
    return re.sub(r"^microsoft/resnet-(\d+)$", r"timm/resnet\1", backbone)


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", location) is not None


def is_bucket(location: str) -> bool:
    return location.startswith(("s3://", "gs://", "gcs://"))


def path_or_bucket(text: str | os.PathLike[str], what: str) -> Path | str:
    """A bucket's URL stays text. `what` names the argument."""
    location = os.fspath(text)
    if not _names_a_url(location.removeprefix("file://")):
        return local_path(location, what)
    try:
        return on_disk_or_bucket(location)
    except ValueError as error:
        raise UserError(f"{what}: {error} (got {location}).") from None


def local_path(text: str | os.PathLike[str], what: str) -> Path:
    """Refuses a URL, also one whose `//` a Path has folded. `what` names the argument."""
    location = os.fspath(text).removeprefix("file://")
    if _names_a_url(location):
        url = re.sub(":/+", "://", location, count=1)
        raise UserError(f"{what} {_NO_URLS} (got {url}).")
    if not location.strip():
        raise UserError(f"{what} is empty.")
    return Path(os.path.expanduser(location))


def _names_a_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.:-]+:/", location) is not None


def _whole_number(value: Any) -> Any:
    if not (isinstance(value, str) and NUMBER.fullmatch(value)):
        return value
    if re.fullmatch(r"\d{1,3}\.\d{3}", value):
        raise ValueError("write a whole number with no point or separator")
    number = Decimal(value)
    if abs(number) >= 2**63:
        raise ValueError("it is too large")
    return int(number) if number == int(number) else value


def _guess_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _guess_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_guess_types(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ValueError(
            "it takes only what can be saved: numbers, text, lists and dicts. For more, write a "
            "class and name it as module:Class"
        )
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
    if "\0" in location:
        raise ValueError("it holds a null character")
    if is_url(location):
        return location
    if _names_a_url(location):
        raise ValueError("write a URL as text, in the form s3://bucket/name")
    return os.path.abspath(os.path.expanduser(location))


def on_a_disk(location: str) -> str:
    if _names_a_url(location.removeprefix("file://")):
        raise ValueError(f"it {_NO_URLS}")
    return absolute(location)


def on_disk_or_bucket(location: str) -> str:
    if not is_url(location := absolute(location)):
        return location
    if not is_bucket(location):
        raise ValueError("it must be on a disk, or at an s3:// or gs:// URL")
    bucket, *parts = (url := location.rstrip("/")).partition("://")[2].split("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket) or {"", ".", ".."} & {*parts} or "?" in url:
        raise ValueError("write the URL as s3://bucket/name, with no key, query, // or .. in it")
    return url


def _pretrained_or_path(init: str) -> str:
    return init if init == "pretrained" else on_disk_or_bucket(init)


def _name_or_path(model: str) -> str:
    """A path that exists wins over a pretrained model's name."""
    is_name = re.fullmatch(r"(timm|facebook|microsoft|google|openai)/[^/]+", model)
    return model if is_name and not os.path.lexists(model) else on_disk_or_bucket(model)


def _not_huge(value: float) -> float:
    if abs(value) > _LARGEST:
        raise ValueError(f"it must be at most {_LARGEST:g} in size")
    return value


def _prompts(prompts: list[str]) -> list[str]:
    if not prompts or not all("{}" in prompt for prompt in prompts):
        raise ValueError("each needs {} where the class's name goes, as in 'a photo of a {}.'")
    return prompts


def _function(value: Any) -> Any:
    named = isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.<> ]+", value)
    if not (named or callable(value)):
        raise ValueError("name a function as module:function")
    return value


def qualified_name(function: str | Callable[..., Any]) -> str:
    """`module:name`. The name of what cannot be imported, such as a lambda, holds a `<`."""
    if isinstance(function, str):
        return function
    if isinstance(function, partial):
        module, _, name = qualified_name(function.func).partition(":")
        return f"{module}:<partial {name}>"
    name = getattr(function, "__qualname__", f"<{type(function).__qualname__} object>")
    return f"{getattr(function, '__module__', None) or type(function).__module__}:{name}"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _value_range(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        ranges = validate(value)
    except ValidationError:
        raise ValueError("write auto, per_file, [low, high], or a list of such pairs") from None
    pairs = [ranges] if isinstance(ranges, tuple) else ranges
    if not isinstance(pairs, str) and any(low >= high for low, high in pairs):
        raise ValueError("low must be less than high")
    return ranges


Whole = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1)]
Width = Annotated[Count, Field(le=2**24)]
Number = Annotated[float, AfterValidator(_not_huge)]
Positive = Annotated[float, Field(gt=0), AfterValidator(_not_huge)]
NotNegative = Annotated[float, Field(ge=0), AfterValidator(_not_huge)]
# Only compared with, so that any size can stand for "never".
Threshold = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
_Pair = tuple[Number, Number]
ValueRange = Annotated[
    Literal["auto", "per_file"] | _Pair | Annotated[list[_Pair], Field(min_length=1)],
    WrapValidator(_value_range),
]
Location = Annotated[str, AfterValidator(absolute)]
LocalPath = Annotated[str, AfterValidator(on_a_disk)]
PathOrBucket = Annotated[str, AfterValidator(on_disk_or_bucket)]
Init = Annotated[str, AfterValidator(_pretrained_or_path)]
AnyModel = Annotated[str, AfterValidator(_name_or_path)]
Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_function),
    PlainSerializer(qualified_name, when_used="json"),
]
Sources = Annotated[list[Location], BeforeValidator(_as_list), Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Prompts = Annotated[Names, AfterValidator(_prompts)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_guess_types)]
