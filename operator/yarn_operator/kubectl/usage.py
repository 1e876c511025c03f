"""usage: hours of devices, cpu and memory, from the operator's daily totals."""

from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Literal

import typer

from yarn_operator.kubectl.amounts import seconds
from yarn_operator.kubectl.cluster import path
from yarn_operator.kubectl.output import Json, print_csv, print_list
from yarn_operator.support.errors import UserError

GROUPINGS = ("day", "user", "queue", "model")


def first_day(since: str, now: datetime) -> date:
    try:
        return date.fromisoformat(since) if "-" in since else (now - timedelta(seconds=seconds(since))).date()
    except (ValueError, OverflowError, UserError):
        raise UserError(f"--since {since} is neither a duration such as 7d nor a date such as 2026-12-01") from None


def totals(records: list[Json], since: date, by: list[str], now: datetime) -> list[Json]:
    records = [each for each in records if each.get("status", {}).get("accountedUntil")]
    newest = max(records, key=lambda each: each["status"]["accountedUntil"], default=None)
    sums: defaultdict[tuple[str, ...], float] = defaultdict(float)

    def add(day: str, entry: Json, amount: float) -> None:
        if day >= since.isoformat() and amount > 0:
            sums[tuple((entry | {"day": day}).get(key, "") for key in (*by, "resource"))] += amount

    for record in records:
        for entry in record["status"].get("entries", []):
            add(record["metadata"]["name"], entry, entry.get("seconds", 0))
    if newest:
        # The operator writes only on a change, so what was held then is held still.
        start = datetime.fromisoformat(newest["status"]["accountedUntil"])
        while start < now:
            end = min(now, start.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1))
            for entry in newest["status"].get("entries", []):
                add(start.date().isoformat(), entry, entry.get("held", 0) * (end - start).total_seconds())
            start = end
    keys = (*by, "resource")
    return [dict(zip(keys, key, strict=True)) | {"hours": round(sums[key] / 3600, 6)} for key in sorted(sums)]


def usage(
    context: typer.Context,
    since: Annotated[str, typer.Option(metavar="DURATION|DATE", help="It counts whole UTC days.")] = "30d",
    by: Annotated[str, typer.Option(metavar="KEY,...", help=f"Any of {', '.join(GROUPINGS)}.")] = "user",
    output: Annotated[
        Literal["csv", "json", "yaml"] | None,
        typer.Option("--output", "-o", metavar="csv|json|yaml", help="The form of the output."),
    ] = None,
) -> None:
    """Show device-hours, cpu-hours and GiB-hours of memory."""
    keys, now = list(dict.fromkeys(filter(None, by.split(",")))), datetime.now(UTC)
    if not set(keys) <= set(GROUPINGS):
        raise UserError(f"--by takes any of {', '.join(GROUPINGS)}, separated by commas")
    start = first_day(since, now)
    items = totals(context.obj.items(path("yarnusages")), start, keys, now)
    if output == "csv":
        print_csv([*keys, "resource", "hours"], [each | {"hours": f"{each['hours']:.6f}"} for each in items])
    else:
        rows = [{key.upper(): cell for key, cell in each.items()} | {"HOURS": f"{each['hours']:.2f}"} for each in items]
        print_list(items, rows, output)
