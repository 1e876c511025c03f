"""`kubectl yarn`. main.py lists the commands, whose modules import the shared ones and never each other.

To start fast, it works on plain JSON, and imports `api` or a heavy library only inside a command that needs it. So it
spells a few of `api`'s names itself.
"""
