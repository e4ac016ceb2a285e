"""From the paths that a user gives to the traces of one run."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from frnccl.settings import trace_directory
from frnccl.trace.discover.candidates import Candidate, UnreadableFile, gather
from frnccl.trace.discover.relatives import attempts_before, main_world, related_folders, worlds_of
from frnccl.trace.model import Progress, Run, TraceError
from frnccl.trace.sightings import sight_processes
from frnccl.trace.sources import Content, Source, find_sources

_MAX_LISTED = 5
_MAX_FILE_WARNINGS = 20
_RUN_STAMP = len("run-YYYYMMDD-HHMMSS")


class ListedRun(NamedTuple):
    name: str
    span_ns: tuple[int, int]
    """From its start to its last sign of life, or 0 where that is unknown."""
    size_bytes: int
    load: Callable[[], Run]


class _Found(NamedTuple):
    given: list[str]
    sources: list[Source]
    candidates: list[Candidate]
    """Newest first."""
    unreadable: list[UnreadableFile]


def load_run(
    paths: Sequence[str | os.PathLike[str]], progress: Progress | None = None, *, run: str | None = None
) -> Run:
    """Loads the newest run under `paths`, or the one whose name contains `run`. No paths means FRNCCL_DIR.

    Raises TraceError if nothing is usable. Lesser trouble goes into the run's warnings.
    """
    given = [os.fspath(path) for path in paths] or _default_paths(newest_only=run is None)
    found = _find(given, progress)
    return _load(found, found.candidates[0] if run is None else _select(found.candidates, run), run is None, progress)


def list_runs(paths: Sequence[str | os.PathLike[str]], progress: Progress | None = None) -> list[ListedRun]:
    """Returns every run under `paths`, newest first, as `--run` numbers them. Raises TraceError if there is none."""
    found = _find([os.fspath(path) for path in paths] or _default_paths(newest_only=False), progress)
    sizes = {source.name: os.stat(source.path).st_size for source in found.sources if source.path}
    return [
        ListedRun(
            run.label, run.span_ns, sum(sizes[name] for name in run.names), partial(_load, found, run, False, None)
        )
        for run in found.candidates
    ]


def _find(given: list[str], progress: Progress | None) -> _Found:
    sources = find_sources(given)
    candidates, unreadable = gather(sources, progress)
    if not candidates:
        raise TraceError(_explain_nothing(given, sources, unreadable))
    return _Found(given, sources, _newest_first(candidates), unreadable)


def _load(found: _Found, wanted: Candidate, by_default: bool, progress: Progress | None) -> Run:
    """With `by_default`, the user has chosen no run, and so gets the main world of this one and is told of the rest."""
    given, sources, candidates, unreadable = found
    worlds = worlds_of(wanted, candidates)
    chosen = main_world(worlds) if by_default else worlds[0]
    warnings = [_state_choice(chosen, worlds, candidates)] if by_default and len(candidates) > len(worlds) else []
    unreadable = _unreadable_of(chosen, candidates, unreadable)
    warnings += _abridge([file.message for file in unreadable], _MAX_FILE_WARNINGS, "files cannot be read")
    named = set(given) - {file.name for file in unreadable}
    strays = [f"{s.name}: {s.problem}" for s in sources if s.content is Content.OTHER and s.name in named]
    warnings += _abridge(strays, _MAX_LISTED, "files are not traces")

    traces = chosen.open(warnings, progress)
    world_size = max(max(trace.world_size, rank + 1) for rank, trace in traces.items())
    unreadable_ranks = {file.rank for file in unreadable if file.rank is not None} - traces.keys()
    if traces[min(traces)].process is None and _may_be_hosts(chosen, candidates, world_size):
        raise TraceError(
            f"{chosen.label} has {len(traces)} of {world_size} ranks, and other dumps of the same time have the same "
            "numbers. If those are local ranks, name the files after their global ranks; else give one run's paths"
        )
    return Run(
        traces,
        world_size,
        _locate(given, chosen, worlds, candidates),
        tuple(warnings),
        frozenset(rank for rank in unreadable_ranks if rank < world_size),
        sightings=sight_processes(traces),
        name=chosen.run_name,
        other_worlds=tuple(_open(world, given, worlds, candidates) for world in worlds if world is not chosen),
        earlier_attempts=tuple(_open(old, given, [old], candidates) for old in attempts_before(chosen, candidates)),
    )


def _open(related: Candidate, given: list[str], worlds: list[Candidate], candidates: list[Candidate]) -> Run:
    warnings: list[str] = []
    traces = related.open(warnings, None)
    world_size = max(trace.world_size for trace in traces.values())
    location, sightings = _locate(given, related, worlds, candidates), sight_processes(traces)
    return Run(traces, world_size, location, tuple(warnings), sightings=sightings, name=related.run_name)


def _may_be_hosts(chosen: Candidate, candidates: list[Candidate], world_size: int) -> bool:
    """Dumps named by local rank look like simultaneous runs, each with all other hosts dead."""
    first_ns, last_ns = chosen.span_ns
    together = [other for other in candidates if other.span_ns[0] <= last_ns and first_ns <= other.span_ns[1]]
    return len(together) > 1 and sum(len(other.names) for other in together) <= world_size


def _default_paths(newest_only: bool) -> list[str]:
    directory = trace_directory()
    if not directory.is_dir():
        problem = "is not a folder" if directory.exists() else "does not exist"
        raise TraceError(f"no traces: {directory} {problem}. Give a path, or set FRNCCL_DIR as the job did")
    try:
        # Folders are made at a run's start, and their names tell it to the second.
        runs = [
            (path.name[:_RUN_STAMP], path.stat().st_mtime, path)
            for path in directory.glob("run-*")
            if any(path.glob("*"))
        ]
    except OSError as error:
        raise TraceError(f"{error.filename or directory}: {error.strerror}") from error
    if not (runs and newest_only):
        return [str(directory)]
    return [str(folder) for folder in related_folders([path for *_, path in sorted(runs, reverse=True)])]


def _explain_nothing(given: list[str], sources: list[Source], unreadable: list[UnreadableFile]) -> str:
    problems = [file.message for file in unreadable] or [f"{s.name}: {s.problem}" for s in sources]
    where = ", ".join(_abridge(given, _MAX_LISTED, "paths"))
    return "\n  ".join([f"no usable traces in {where}", *_abridge(problems, _MAX_LISTED, "files")])


def _abridge(items: list[str], limit: int, rest: str) -> list[str]:
    return items if len(items) <= limit + 1 else [*items[:limit], f"and {len(items) - limit} more {rest}"]


def _newest_first(candidates: list[Candidate]) -> list[Candidate]:
    newest_start_ns = max(candidate.span_ns[0] for candidate in candidates)

    def recency(candidate: Candidate) -> tuple[int, tuple[float, ...]]:
        return min(candidate.span_ns[1], newest_start_ns), candidate.preference

    return sorted(candidates, key=recency, reverse=True)


def _select(candidates: list[Candidate], wanted: str) -> Candidate:
    if wanted.isdecimal() and len(wanted) < 4 and 0 < int(wanted) <= len(candidates):
        return candidates[int(wanted) - 1]
    matches = [candidate for candidate in candidates if wanted in candidate.label]
    if len(matches) == 1:
        return matches[0]
    listing = [f"{number}: {_describe(candidate)}" for number, candidate in enumerate(candidates, 1)]
    raise TraceError("\n  ".join([f"{len(matches) or 'no'} runs match {wanted!r}. The runs, newest first:", *listing]))


def _describe(candidate: Candidate) -> str:
    files = f"{len(candidate.names)} file{'s' * (len(candidate.names) > 1)}"
    if candidate.span_ns[1] <= 0:
        return f"{candidate.label} ({files})"
    end = datetime.fromtimestamp(candidate.span_ns[1] // 10**9, timezone.utc)
    return f"{candidate.label} ({files}, until {end:%Y-%m-%d %H:%M:%S} UTC)"


def _state_choice(chosen: Candidate, worlds: list[Candidate], candidates: list[Candidate]) -> str:
    others = [f"--run {n} is {_describe(other)}" for n, other in enumerate(candidates, 1) if other not in worlds]
    return "; ".join(
        [f"found {len(candidates)} runs and chose the newest, {_describe(chosen)}", *_abridge(others, 3, "runs")]
    )


def _unreadable_of(
    chosen: Candidate, candidates: list[Candidate], unreadable: list[UnreadableFile]
) -> list[UnreadableFile]:
    """Leaves out those that lie in the folders of other runs."""
    if not unreadable:
        return []
    folders = {os.path.dirname(name) for other in candidates for name in other.names}
    folders -= set(map(os.path.dirname, chosen.names))
    return [file for file in unreadable if os.path.dirname(file.name) not in folders]


def _locate(given: list[str], chosen: Candidate, worlds: list[Candidate], candidates: list[Candidate]) -> str:
    folder = os.path.commonpath([os.path.abspath(folder) for folder in set(map(os.path.dirname, chosen.names))])
    others = (os.path.abspath(name) for other in candidates if other is not chosen for name in other.names)
    needs_narrowing = len(worlds) == 1 and (len(candidates) > 1 or len(given) > _MAX_LISTED)
    if needs_narrowing and os.path.isdir(folder) and not any(name.startswith(folder + os.sep) for name in others):
        return shlex.quote(folder)
    paths = shlex.join(given[:_MAX_LISTED]) + " ..." * (len(given) > _MAX_LISTED)
    return f"{paths} --run {candidates.index(chosen) + 1}" if len(candidates) > len(worlds) else paths
