"""Says which exception ended the program, and which each of its threads is dealing with.

No hook of the program's is replaced for this. Python keeps an uncaught exception in `sys.last_value`, and one that is
passing through a `finally` block or an `__exit__` with its thread.
"""

from __future__ import annotations

import atexit
import dis
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from frnccl.backend import extension
from frnccl.hardware.cuda_errors import parse_cuda_error
from frnccl.settings import error_file
from frnccl.trace.exception_text import with_place
from frnccl.trace.frames import user_frames
from frnccl.trace.layout import FileFlag
from frnccl.trace.model import Frame

_LONGEST_MESSAGE = 700
# Gloo's errors have no class of their own.
_FAILED_WAIT = re.compile(r"Dist(Store|Network)Error|RuntimeError: .*(/gloo/|pair closure|monitoredBarrier)")


def note_exit_at_exit() -> None:
    """Has the trace told of the interpreter's exit, before the exit handlers that were registered until now."""
    atexit.unregister(_note_exit)
    atexit.register(_note_exit)


def describe_threads() -> dict[int, tuple[bytes, str]]:
    """Returns each thread's name, and the JSON of its exception or nothing, by id. The extension calls this."""
    handled: dict[int, Any] = sys._current_exceptions()
    described = {}
    for thread in threading.enumerate():
        uncaught = _uncaught() if thread is threading.main_thread() else None
        error = handled.get(thread.ident or 0) if uncaught is None else uncaught
        error = error[1] if isinstance(error, tuple) else error  # It is a tuple up to Python 3.11.
        raised = ""
        if error is not None:
            error = _first_if_not_own(error)
            facts = {"message": _describe(error), "uncaught": error is uncaught, "own_error": _is_own(error)}
            raised = json.dumps(facts)
        described[thread.ident or 0] = (thread.name.encode(errors="replace"), raised)
    return described


def _note_exit() -> None:
    error = _uncaught()
    message = b"" if error is None else _describe(error).encode(errors="replace")
    is_own = _is_own(error)
    flags = FileFlag.ENDED_BY_OWN_ERROR * is_own
    flags |= FileFlag.ENDED_BY_UNRECORDED_WAIT * (not is_own and any(map(_is_failed_wait, _chain(error))))
    extension.note_interpreter_exit(message, flags, wants_verdict=not is_own and _wants_verdict(error))
    # One of Gloo's workers may be waiting for the GIL to free a tensor. Getting it during finalization would abort.
    time.sleep(0.005)


def _wants_verdict(error: BaseException | None) -> bool:
    """Returns whether someone needs the verdict on this exception before the rank ends.

    That is torchrun, if it has no words of the program's to show, and whoever must know of a failed GPU.
    """
    if not isinstance(error, Exception):
        return False
    return bool(parse_cuda_error(_text_of(error)) or (error_file() and not os.path.exists(error_file())))


def _uncaught() -> BaseException | None:
    """Returns the exception that ended the program. At a prompt or in a notebook, none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _is_own(error: BaseException | None) -> bool:
    """Returns whether this is an error that frnccl raised after a failure, or arose from one."""
    return any(extension.is_own_error(_text_of(link).encode(errors="replace")) for link in _chain(error))


def _is_failed_wait(error: BaseException) -> bool:
    """Returns whether torch raised this when a store or stock Gloo gave up on a peer. No `raise` statement counts."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if step is None or step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        return False
    return bool(_FAILED_WAIT.match(_text_of(error)))


def _first_if_not_own(error: BaseException) -> BaseException:
    """Returns the program's exception that an error of ours interrupted, as in a `finally` block, or else `error`."""
    *_, first = _chain(error)
    return first if _is_own(error) and not _is_own(first) else error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _text_of(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def _describe(error: BaseException) -> str:
    """Returns the exception's type and text, and on a second line the program's line that raised it."""
    steps = traceback.walk_tb(error.__traceback__)
    frames = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps]
    return with_place(_text_of(error)[:_LONGEST_MESSAGE], next(reversed(user_frames(frames)), None))
