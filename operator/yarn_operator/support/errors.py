class UserError(Exception):
    """A problem that the person running the command can fix. It is shown as a message, with no traceback."""


class Restart(Exception):
    """The process should start afresh, with the same command."""
