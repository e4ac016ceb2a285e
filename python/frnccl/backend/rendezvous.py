"""Agrees with the other ranks on the run's name, in a few store calls that wait for nobody.

A launcher's store outlives its workers, and torch's group names start again after a destroy. So keys would meet the
leftovers of an earlier attempt or init, unless each had a prefix of its own: the token agreed here.
"""

from __future__ import annotations

import json
import os
import secrets
import time
from dataclasses import dataclass
from typing import Any

_nonces: dict[int, str] = {}


@dataclass(frozen=True)
class Agreement:
    run: str
    token: str
    has_cuda: bool


def agree(store: Any, rank: int, *, previous_run: str | None, has_cuda: bool) -> Agreement:
    """The first rank to arrive decides. `previous_run` is proposed again, so that a second init keeps its files."""
    attempt = _claim_seat(store, rank)
    run = previous_run or f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    proposal = json.dumps([run, secrets.token_hex(8), has_cuda])
    run, nonce, has_cuda = json.loads(_claim(store, f"frnccl/{attempt}/run", proposal))
    init = store.add(f"frnccl/{attempt}/inits/{rank}", 1)
    return Agreement(run, f"{nonce}-{init}", has_cuda)


def _claim_seat(store: Any, rank: int) -> int:
    """The newest attempt in which no other process has been this rank.

    The launcher's restart count cannot number the attempts, since an agent counts only its own workers' failures. It
    still helps a rank whose predecessor died before it took its seat.
    """
    process = _nonces.setdefault(os.getpid(), secrets.token_hex(8))
    agent, restarts = os.environ.get("GROUP_RANK", "0"), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    attempt = int(_claim(store, "frnccl/attempt", "0"))
    while (
        _claim(store, f"frnccl/{attempt}/seat/{rank}", process) != process
        or _claim(store, f"frnccl/{attempt}/agent/{agent}", restarts) != restarts
    ):
        store.compare_set("frnccl/attempt", str(attempt), str(attempt + 1))
        attempt += 1
    return attempt


def _claim(store: Any, key: str, value: str) -> str:
    return bytes(store.compare_set(key, "", value)).decode()
