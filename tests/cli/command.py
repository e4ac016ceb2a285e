"""Ways to run the command."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

from click.testing import CliRunner

from frnccl.cli.commands import frnccl

COMMAND = [sys.executable, "-m", "frnccl"]


def invoke(*arguments):
    """In this process, with its output in a pipe."""
    return CliRunner().invoke(frnccl, list(map(str, arguments)))


def on_terminal(*arguments, **variables):
    """All that the command writes to a terminal."""
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"TERM": "xterm", "COLUMNS": "200", "LINES": "50", **variables}
    chunks = []
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # Linux ends a terminal with EIO.
            while chunk := terminal.read(1 << 16):
                chunks.append(chunk)
    return b"".join(chunks).decode()
