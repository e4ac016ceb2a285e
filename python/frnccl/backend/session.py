"""Starts the C++ side of a session, once for each init_process_group."""

from __future__ import annotations

import json
import math
import os
from datetime import timedelta

import torch
from torch._C._distributed_c10d import Store

from frnccl.backend import extension
from frnccl.backend.child import python_command, python_environment
from frnccl.backend.descriptors import make_room_in_store
from frnccl.backend.digests import configure_digests
from frnccl.backend.facts import describe_rank
from frnccl.backend.hardware_probe import follow_probe
from frnccl.backend.location import Location, prepare_location
from frnccl.backend.rendezvous import Claimant, agree
from frnccl.backend.threads import note_exit_at_exit
from frnccl.settings import Settings, absolute, default_startup_s, error_file, node_name, on_verdict, read_settings


def start_session(store: Store, rank: int, world_size: int) -> extension.Session:
    """Makes this process a rank of a new world. It stays in any other world in which it still has a group."""
    settings = read_settings()
    # Unlike is_available(), this leaves the process able to fork.
    has_cuda = torch.cuda.device_count() > 0
    make_room_in_store(rank, world_size)
    agreed = agree(store, rank, world_size, previous_run=extension.run_to_continue(rank, world_size), has_cuda=has_cuda)
    stall_ms = _milliseconds(settings.stall_s)
    startup_s = default_startup_s(world_size) if settings.startup_s is None else settings.startup_s
    startup_ms = max(stall_ms, _milliseconds(startup_s))
    location = prepare_location(settings, agreed.run, rank)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")

    recorder = extension.RecorderConfig(
        path=os.fsencode(location.path),
        copy_path=os.fsencode(location.copy_path),
        capacity=settings.buffer_size,
        rank=rank,
        world_size=world_size,
        attempt=int(restarts) if restarts.isdecimal() else 0,
        run=agreed.run,
        job=os.environb.get(b"TORCHELASTIC_RUN_ID") or os.environb.get(b"SLURM_JOB_ID", b""),
        stall_ms=stall_ms,
        startup_ms=startup_ms,
        hash_every=settings.hash_every,
    )
    configure_digests(recorder, settings)
    session = extension.Session(
        store=store,
        recorder=recorder,
        token=agreed.token,
        has_cuda=agreed.has_cuda,
        exits_on_failure=settings.default_group.exits_on_failure,
        pair_routes=settings.p2p == "pair",
        request_pipe=os.fsencode(settings.request_pipe_stem and f"{settings.request_pipe_stem}{rank}.pipe"),
        helper=_helper_command(settings, location, agreed.run, rank, world_size),
        diagnosis=extension.DiagnosisSettings(
            stall=timedelta(milliseconds=stall_ms),
            startup=timedelta(milliseconds=startup_ms),
            idle=timedelta(milliseconds=_milliseconds(settings.idle_s)),
            reports_slow=settings.reports_slow,
            writes_stock_dump=bool(settings.stock_dump_stem),
            has_hook=bool(on_verdict()),
            error_file=os.fsencode(error_file()),
            node=os.fsencode(node_name()),
        ),
        store_is_encrypted=settings.store_is_encrypted,
    )
    session.set_note("rank", json.dumps(describe_rank()))
    if settings.reads_hardware and has_cuda:
        follow_probe(agreed.token, settings.sysfs)
    if error_file():
        session.set_note("error_file", json.dumps(error_file()))
    if agreed.rival:
        _report_rival(session, rank, agreed.rival)
    note_exit_at_exit()
    return session


def _report_rival(session: extension.Session, rank: int, rival: Claimant) -> None:
    session.set_note("rival", json.dumps({"host": rival.host, "pid": rival.pid}))
    extension.print_line(
        f"frnccl warning: two processes claim rank {rank}: this one, and pid {rival.pid} on {rival.host}, if that is "
        "still running. Each needs its own global rank, which is not its LOCAL_RANK."
    )


def _milliseconds(seconds: float) -> int:
    return min(math.ceil(seconds * 1000), 2**32 - 1)


def _helper_command(settings: Settings, location: Location, run: str, rank: int, world_size: int) -> extension.Command:
    """Returns the command of frnccl.in_job, with all that stays the same from task to task."""
    options = {
        "run": run,
        "rank": rank,
        "world-size": world_size,
        "run-dir": os.path.dirname(location.copy_path or location.path),
        "trace": location.path,
        "stock-dump": settings.stock_dump_stem and absolute(f"{settings.stock_dump_stem}{rank}"),
    }
    command = python_command("frnccl.in_job", *(f"--{name}={value}" for name, value in options.items()))
    environment = [f"{name}={value}" for name, value in python_environment().items()]
    return extension.Command(list(map(os.fsencode, command)), list(map(os.fsencode, environment)))
