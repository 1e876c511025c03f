"""The two programs that kubectl runs: kubectl-yarn, and kubectl_complete-yarn."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from yarn_operator.kubectl import flags, hosts, listing, maintenance, people, reach, run, top, usage, why
from yarn_operator.kubectl.cluster import split_flags
from yarn_operator.kubectl.completion import candidates
from yarn_operator.kubectl.output import say
from yarn_operator.support.errors import UserError

KUBECTL_FLAGS = "It also takes kubectl's own flags, such as -n, --context, --kubeconfig, --as and --request-timeout."
COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "why": why.why,
    "logs": reach.logs,
    "exec": reach.execute,
    "port-forward": reach.port_forward,
    "flags": flags.flags,
    "top": top.top,
    "apps": listing.apps,
    "nodes": listing.nodes,
    "queues": listing.queues,
    "attributes": listing.attributes,
    "usage": usage.usage,
    "cordon": maintenance.cordon,
    "drain": maintenance.drain,
    "uncordon": maintenance.uncordon,
    "add-host": hosts.add_host,
    "revoke-host": hosts.revoke_host,
    "add-user": people.add_user,
    "revoke-user": people.revoke_user,
}


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The metavars as they are written, with no more brackets."""
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]


app = typer.Typer(
    help="Run containers on a yarn-operator cluster's devices, and look after that cluster.",
    epilog=KUBECTL_FLAGS,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for name, function in COMMANDS.items():
    app.command(name, cls=_Command, epilog=KUBECTL_FLAGS)(function)


def main() -> None:
    for each in (signal.SIGTERM, signal.SIGHUP):  # as an exit, so that the terminal is restored and --rm is kept
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        try:
            cluster, arguments = split_flags(sys.argv[1:])
            app(arguments, prog_name="kubectl yarn", obj=cluster)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)


def complete() -> None:
    *before, word = sys.argv[1:] or [""]
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    with suppress(UserError, KeyboardInterrupt):
        for candidate in candidates(dict(group.commands), before, word):
            if candidate.startswith(word):
                print(candidate)
    print(":4")  # offer no file names
