"""Keeps text from traces from acting on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spells out control characters, line breaks, and the marks that reverse the direction of text."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
