"""Turns the models into CustomResourceDefinitions, whose schemas allow no references and no unions."""

from collections.abc import Iterator

from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import GROUP, VERSION, Json, Resource
from yarn_operator.api.cluster import YarnCluster
from yarn_operator.api.node import YarnNode
from yarn_operator.api.node_attribute import NodeAttribute
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.ticket import YarnTicket
from yarn_operator.api.usage import YarnUsage

KINDS: list[type[Resource]] = [
    DeviceAllocation,
    YarnApplication,
    YarnQueue,
    YarnCluster,
    YarnNode,
    NodeAttribute,
    YarnUsage,
    YarnTicket,
]


def _structural(schema: Json, definitions: Json) -> Json:
    schema = dict(schema)
    if {"type": "null"} in schema.get("anyOf", []):  # `X | None` is a field that may be left out
        (inner,) = (choice for choice in schema.pop("anyOf") if choice != {"type": "null"})
        return _structural(inner | schema, definitions)
    if "$ref" in schema:
        return _structural(definitions[schema.pop("$ref").rpartition("/")[2]] | schema, definitions)
    schema.pop("title", None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if schema.pop("x-keep-default", False):  # a list's key must have a default, even an empty one
        return schema
    if schema.get("default") in (None, "", [], {}):
        schema.pop("default", None)
    elif "properties" in schema:
        schema["default"] = {}  # the API server then fills in each field's own default
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _structural(schema[key], definitions)
    if "additionalProperties" in schema:
        # Otherwise server-side apply turns a map that it empties into null, which the schema then refuses.
        schema["x-kubernetes-map-type"] = "atomic"
    if "properties" in schema:
        schema["properties"] = {name: _structural(each, definitions) for name, each in schema["properties"].items()}
    return schema


def schema_of(kind: type[Resource]) -> Json:
    source = kind.model_json_schema()
    definitions = source.pop("$defs")
    source["properties"]["metadata"] = {"type": "object"}
    source["required"].remove("metadata")
    return {key: value for key, value in _structural(source, definitions).items() if value}


def missing_fields(wanted: Json, installed: Json, path: str = "") -> Iterator[str]:
    """What an installed schema would drop or refuse. A newer one, which has more, will do."""
    if "enum" in installed:
        yield from (f"{path}={each}" for each in wanted.get("enum", ()) if each not in installed["enum"])
    if "items" in wanted:
        yield from missing_fields(wanted["items"], installed.get("items", {}), path)
    for name, field in wanted.get("properties", {}).items():
        if name in installed.get("properties", {}):
            yield from missing_fields(field, installed["properties"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def crd_name(kind: type[Resource]) -> str:
    return f"{kind.plural}.{GROUP}"


def crd_of(kind: type[Resource]) -> Json:
    version: Json = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": column.name, "type": column.type, "jsonPath": column.path}
            | ({"priority": 1} if column.wide else {})
            for column in kind.columns
        ],
        "selectableFields": [{"jsonPath": path} for path in kind.selectable_fields],
        "schema": {"openAPIV3Schema": schema_of(kind)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": crd_name(kind)},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {
                "kind": kind.__name__,
                "plural": kind.plural,
                "singular": kind.__name__.lower(),
                "shortNames": [kind.short_name],
                **({"categories": ["yarn"]} if kind.everyday else {}),
            },
            "versions": [{key: value for key, value in version.items() if value}],
        },
    }
