import pytest

from frnccl.trace.layout import Observed
from frnccl.trace.sightings import parse_status


def stat(state, flags=0x400100, start=777):
    return f"42 (odd) Z name) {state} 1 42 42 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 9 0 {start} 4096 1".encode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (stat("S"), Observed.RUNNING),
        (stat("D"), Observed.RUNNING),
        (stat("T"), Observed.STOPPED),
        (stat("t"), Observed.STOPPED),
        (stat("Z"), Observed.GONE),
        (stat("D", flags=0x400104), Observed.GONE),
        (stat("S", start=778), Observed.GONE),
        (b"", Observed.GONE),
    ],
    ids=["sleeps", "in a driver", "stopped", "in a debugger", "zombie", "slow to exit", "pid reused", "empty"],
)
def test_what_proc_says_of_a_process(text, expected):
    assert parse_status(text, 777) is expected
