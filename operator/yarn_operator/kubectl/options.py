"""Arguments that several commands share. Completion goes by their metavars."""

from typing import Annotated, Literal

import typer

Allocation = Annotated[str, typer.Argument(metavar="ALLOCATION", help="The DeviceAllocation's name.")]
Nodes = Annotated[list[str], typer.Argument(metavar="NODE...", help="The YarnNodes' names.")]
Output = Annotated[
    Literal["json", "yaml", "wide"] | None,
    typer.Option("--output", "-o", metavar="json|yaml|wide", help="The form of the output."),
]
Stdin = Annotated[bool, typer.Option("--stdin", "-i", help="Pass stdin to the container.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Give it a terminal.")]
