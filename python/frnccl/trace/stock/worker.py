"""The inside of the sandbox: reads paths from its parent and answers each with a Dump, or with what is wrong."""

from __future__ import annotations

import gc
import pickle
import resource
import signal
import sys
from contextlib import suppress

from frnccl.trace.limits import MAX_DUMP_BYTES
from frnccl.trace.stock.decode import DumpError, decode_dump
from frnccl.trace.stock.dump import Dump

# A real dump needs about 12 bytes of memory, and 40 ns, for each of its bytes.
_MEMORY_BASE_BYTES = 256 << 20
_MEMORY_PER_BYTE = 64
_CPU_BASE_S = 1.0
_CPU_S_PER_BYTE = 1e-6


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # Collections would take as long as the unpickling, and real dumps hold no cycles.
    with suppress(EOFError):
        while True:
            pickle.dump(_answer(pickle.load(sys.stdin.buffer)), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()


def _answer(path: str) -> Dump | str:
    try:
        _set_budget(MAX_DUMP_BYTES)
        with open(path, "rb") as file:
            data = file.read()
        _set_budget(len(data))
        return decode_dump(data)
    except OSError as error:
        return error.strerror or str(error)
    except DumpError as error:
        return str(error)
    except MemoryError:
        return "refused: it takes far more memory than a dump of its size"
    except (RecursionError, ValueError):
        return "refused: its data is nested too deeply, or a number is too long"


def _set_budget(size: int) -> None:
    # The timer's signal ends the process, which works inside C code too.
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_BASE_S + size * _CPU_S_PER_BYTE)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError, OSError):  # A lower limit is in force, or the system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BASE_BYTES + size * _MEMORY_PER_BYTE, hard_limit))
