"""Writes and reads an exception as a trace keeps it: its type and text, and last the line that raised it."""

from __future__ import annotations

from frnccl.trace.model import Frame

_BEFORE_PLACE = "\nat "


def with_place(text: str, frame: Frame | None) -> str:
    return text + _BEFORE_PLACE + name_place(frame) if frame else text


def name_place(frame: Frame) -> str:
    return f"{frame.file}:{frame.line} in {frame.function}"


def place_of(message: str) -> str:
    """Returns the line that raised an exception, as `name_place` has it, or nothing."""
    _, found, place = message.rpartition(_BEFORE_PLACE)
    return place if found and "\n" not in place else ""


def headline_of(message: str) -> str:
    return message.partition("\n")[0]


def exception_type(message: str) -> str:
    """Returns the name of the class."""
    return headline_of(message).partition(":")[0].rpartition(".")[2]
