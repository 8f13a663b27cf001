"""What qexport's pydantic models share, and their errors in plain words."""

from collections.abc import Iterator
from typing import Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError


class Settings(BaseModel):
    """Something that users write: frozen, and an unknown key is a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Record(BaseModel):
    """Something that qexport writes: frozen, and keys that later releases add are passed over."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def as_share(value: Any) -> Any:
    """Takes 90% for 0.9."""
    return float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value


def one_of(*allowed: int) -> AfterValidator:
    """Like `Literal`, for numbers that may be written as text."""

    def check(value: int) -> int:
        if value not in allowed:
            raise ValueError(f"must be {', '.join(map(str, allowed[:-1]))} or {allowed[-1]}")
        return value

    return AfterValidator(check)


def problems(error: ValidationError) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Each mistake's place, and a sentence with its key, its value and the reason."""
    for item in error.errors():
        key = ".".join(str(part) for part in item["loc"])
        reason = item["msg"].removeprefix("Value error, ")
        if item["type"] == "extra_forbidden":
            yield item["loc"], f"the key {key!r} is unknown. Check its spelling, or remove it."
        elif item["type"] == "missing":
            yield item["loc"], f"{key!r} is required."
        elif item["input"] is None:
            yield item["loc"], f"{key} is empty. Give it a value, or remove it."
        else:
            value = "" if isinstance(item["input"], dict) else f" is {str(item['input'])[:80]!r}"
            yield item["loc"], f"{key or 'the content'}{value}: {reason[0].lower()}{reason[1:]}."


def is_none(value: object) -> bool:
    """For `exclude_if`: a key of a feature that was not used is not written."""
    return value is None
