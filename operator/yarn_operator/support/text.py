"""Keeps what users wrote from steering a terminal, or from passing for a line of our logs."""

import logging


def plain(value: object) -> str:
    """Writes each control character as its escape."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


def plain_lines(value: object) -> str:
    """Like `plain`, but keeps line breaks. Each line after the first is indented."""
    return "\n    ".join(map(plain, str(value).split("\n")))


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain_lines(super().format(record))
