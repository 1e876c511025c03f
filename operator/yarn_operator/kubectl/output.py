"""Prints tables and documents. What users wrote stays text: it cannot steer a terminal or a spreadsheet."""

import csv
import json
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from yarn_operator.support.text import plain

Json = dict[str, Any]


def say(text: str) -> None:
    """A remark, kept out of the output that a script would read."""
    print(*map(plain, text.splitlines()), sep="\n", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Json]) -> None:
    """The keys are the headings."""
    if not rows:
        say("No resources found.")
        return
    lines = [list(rows[0]), *(["-" if cell in (None, "") else plain(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_csv(headings: Sequence[str], rows: Sequence[Json]) -> None:
    def inert(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return f"'{plain(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else plain(cell)

    lines = [[inert(row[heading]) for heading in headings] for row in rows]
    csv.writer(sys.stdout, lineterminator="\n").writerows([headings, *lines])


def print_document(document: Json, form: str) -> None:
    if form == "json":
        print(json.dumps(document, indent=4))
    else:
        import yaml

        print(yaml.safe_dump(document, sort_keys=False), end="")


def print_list(items: Sequence[Json], rows: Sequence[Json], form: str | None, wide: Sequence[str] = ()) -> None:
    """The items as a document, or else their rows, in which some columns are for `-o wide` alone."""
    if form in ("json", "yaml"):
        print_document({"apiVersion": "v1", "kind": "List", "items": list(items)}, form)
    else:
        print_table([{key: cell for key, cell in row.items() if form == "wide" or key not in wide} for row in rows])


def seconds_since(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def age(item: Json) -> str:
    seconds = max(0, int(seconds_since(item["metadata"]["creationTimestamp"])))
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // size}{unit}" for unit, size in units if seconds >= 2 * size), f"{seconds}s")


def node_state(node: Json) -> str:
    state = node.get("status", {}).get("state", "New")
    return f"{state},Cordoned" if node.get("spec", {}).get("unschedulable") else str(state)


def condition(item: Json, kind: str) -> Json:
    return next((each for each in item.get("status", {}).get("conditions", []) if each["type"] == kind), {})
