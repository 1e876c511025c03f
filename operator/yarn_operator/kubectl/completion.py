"""The words that may come next on a command line."""

from itertools import pairwise
from typing import Any

from yarn_operator.kubectl.cluster import SWITCHES, VALUE_FLAGS, Cluster, path, split_flags


def _values(cluster: Cluster, metavar: str) -> list[str]:
    if "|" in metavar and metavar.islower():
        return metavar.split("|")
    if metavar == "--context":
        return cluster.kubectl("config", "get-contexts", "-o=name").split()
    if metavar in ("-n", "--namespace", "USER"):
        collection = path("namespaces", api="v1")
    elif metavar == "ALLOCATION":
        collection = path("deviceallocations", cluster.namespace)
    elif metavar in ("NODE", "NODE...", "QUEUE"):
        collection = path("yarnqueues" if metavar == "QUEUE" else "yarnnodes")
    else:
        return []
    return [each["metadata"]["name"] for each in cluster.items(f"{collection}?timeout=5s")]


def candidates(commands: dict[str, Any], before: list[str], word: str) -> list[str]:
    """Commands, flags or names. The caller keeps those that start with the word."""
    if "--" in before:
        return []
    if before and before[-1] in VALUE_FLAGS:
        return _values(split_flags(before[:-1])[0], before[-1])
    cluster, words = split_flags(before)
    if not words or words[0] not in commands:
        return [] if words else list(commands)
    parameters = commands[words[0]].params
    options = {flag: each for each in parameters for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"}
    with_value = {flag for flag, each in options.items() if not each.is_flag}
    if words[-1] in with_value:
        return _values(cluster, options[words[-1]].metavar or "")
    if word.startswith("-"):
        return [*options, "--help", *VALUE_FLAGS, *SWITCHES]
    given = [each for last, each in pairwise(words) if not each.startswith("-") and last not in with_value]
    arguments = [each.metavar for each in parameters if each.param_type_name == "argument"]
    if len(given) < len(arguments):
        return _values(cluster, arguments[len(given)])
    return _values(cluster, arguments[-1]) if arguments and "..." in arguments[-1] else []
