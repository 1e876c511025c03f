"""Reads the YAML files that people write for us: the agent's config and simulation profiles."""

from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from yarn_operator.api.settings import Settings, explain
from yarn_operator.support.errors import UserError

S = TypeVar("S", bound=Settings)


def _as_typed(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
    """Scalars stay text until a field gives them a type: YAML's own guesses turn 580.10 into 580.1, and 010 into 8."""
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else _as_typed(item, loader) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    keys = [key.value for key, _ in node.value]
    for index, (key, _) in enumerate(node.value):
        if key.value in keys[:index]:
            raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
    loader.flatten_mapping(node)
    return {
        # A plugin's options have no fields of ours, so there YAML's guesses stand.
        str(key.value): loader.construct_object(value, True) if key.value == "options" else _as_typed(value, loader)
        for key, value in node.value
    }


def read_document(path: Path) -> Any:
    """The file's content, before any model has checked it."""
    try:
        with path.open("rb") as file:
            loader = yaml.SafeLoader(file)
            document = loader.get_single_node()
        return (document and _as_typed(document, loader)) or {}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deep, or has an alias inside its own anchor") from None


def read_settings(kind: type[S], path: Path) -> S:
    try:
        return kind.model_validate(read_document(path))
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error)}") from None
