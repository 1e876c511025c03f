"""The base of what people write for us outside the cluster, where no API server checks it first."""

from typing import Any

from pydantic import ConfigDict, ValidationError, model_validator

from yarn_operator.api.base import Model
from yarn_operator.api.names import did_you_mean


class Settings(Model):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known and key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {did_you_mean(key, known)}")
        # A key with nothing after it is one whose entries have been commented out.
        return {key: it for key, it in data.items() if it is not None} if isinstance(data, dict) else data


def explain(error: ValidationError) -> str:
    problems = []
    for each in error.errors():
        place = ".".join(map(str, each["loc"]))
        text = "expected keys and values" if each["type"] == "model_type" else each["msg"].removeprefix("Value error, ")
        if each["type"] != "value_error" and isinstance(each["input"], str):
            text += f", not {each['input']!r}"
        problems.append(f"{place}: {text}" if place else text)
    return "; ".join(problems)
