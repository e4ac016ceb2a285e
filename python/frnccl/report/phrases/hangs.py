"""Words for the rules in analysis/hang/rules.py, and for how a process ended."""

from __future__ import annotations

from frnccl.analysis.findings import Fault
from frnccl.report.phrases.mismatches import SAME_ORDER, issued_on_group
from frnccl.report.phrases.template import FactPhrase, Phrase

_FROZEN = "The process is stopped or cannot run: look for SIGSTOP, a debugger, swapping or a frozen container."
_LEFT_EARLY = "It ran out of work before the others: give all ranks the same number of steps, or use DDP's join()."
_STALLED = "Look in that host's dmesg for Xid errors and at nvidia-smi, then for a kernel that never ends."
_TRANSPORT = "Check the links between these hosts, and run again with NCCL_DEBUG=INFO."
_SILENT = "See whether the process started, and whether its host is up. If it left a trace there, add that and rerun."
_UNMATCHED = (
    "Each send needs one receive on its peer, in the same order and with the same tag. Check how the peer is chosen."
)


def _death(fault: Fault) -> str:
    if fault.operation is None:
        return "{ending}"
    if fault.facts["had_issued"]:
        return "{ending}, in {operation}"
    if fault.operation.name in ("send", "recv"):
        return "{ending}, before it answered rank {operation.rank}'s {operation}"
    return "{ending}, before {operation}"


def _missing(fault: Fault) -> str:
    if fault.parted:
        return SAME_ORDER
    if not fault.facts["has_threads"]:
        return "Stock dumps do not say what the rank is doing instead. Read its log, or run py-spy dump on it."
    if fault.facts["finished"]:
        return _LEFT_EARLY
    if fault.facts["frozen"]:
        return _FROZEN
    return "See what the rank is doing in its stack. If it is merely slow there, raise the group's timeout."


def _crossed(fault: Fault) -> str:
    if fault.facts["has_transfers"]:
        return "Let one side of each pair send first, or post both directions in one batch_isend_irecv."
    return "Ranks that share several groups must use them in the same order."


def _until_asked_to_stop(fault: Fault) -> str:
    is_transfer = fault.operation is not None and fault.operation.name in ("send", "recv")
    due = "answered rank {operation.rank}'s" if is_transfer else "issued"
    return f"had not {due} {{operation}} when it was asked to stop"


_LEFT_ITS_HABIT = Phrase("issued {operation}, where earlier steps had {usual:call}", _UNMATCHED)
_OUT_OF_ORDER = Phrase("went into {own} before {operation}, against the order of the others", _crossed)

REASONS = {
    "skipped_answer": Phrase("finished without answering rank {operation.rank}'s {operation}", _UNMATCHED),
    "unusual_transfer": _LEFT_ITS_HABIT,
    "unexpected_transfer": Phrase("issued {operation}, which no peer answered before finishing", _UNMATCHED),
    "issued_after_others_finished": Phrase("issued {extra} after {finished:ranks} had finished", SAME_ORDER),
    "exited_early": Phrase(_death, _LEFT_EARLY),
    "vanished": Phrase(_death, "Look in that host's dmesg for the out-of-memory killer, and in the scheduler's log."),
    "crashed": Phrase(_death, "Read that rank's own log. The other ranks' errors only follow from this."),
    "stopped_with_its_waiters": Phrase("{operation} waited for {ranks:ranks} when both jobs were stopped"),
    "stopped_with_its_job": Phrase(
        "{operation} waits for {ranks:ranks}, whose own job was stopped", "Read that job's own verdict."
    ),
    "aborted_in_its_job": Phrase(
        "{operation} waits for {ranks:ranks}, which aborted in another job", "Read that job's own verdict."
    ),
    "raised_and_lives_on": Phrase(
        "raised {message:headline}, and {never} issued {operation}",
        "Mend the exception. A thread that is no daemon kept the process up, so the launcher did not notice.",
    ),
    "never_answered": Phrase("{never} answered rank {operation.rank}'s {operation}", _missing),
    "woken_by_a_signal": Phrase(_until_asked_to_stop, _missing),
    "issued_too_late": Phrase("issued {operation} only after it had timed out", _missing),
    "never_issued": Phrase("{never} issued {operation}", _missing),
    "traces_lacking": Phrase(
        "{operation} waits, and no usable trace says where {unseen:ranks} stood",
        "Analyze the traces of all hosts together.",
    ),
    "no_answer": Phrase(
        "gave no answer, as when a host is down or cut off, and all other ranks wait in {operation}", _SILENT
    ),
    "no_trace": Phrase("left no trace, and all other ranks wait in {operation}", _SILENT),
    "froze_inside": Phrase("froze in {operation}", _FROZEN),
    "older_dump": Phrase(
        "rank {operation.rank} has not seen the end of {operation}, but nobody waits for it: its dump may be older"
    ),
    "no_device_started": Phrase(
        "no device has come to {operation}: all are busy with, or stuck in, work that was not recorded", _STALLED
    ),
    "never_finished": Phrase("{never} finished {operation}, which {completed:ranks} completed", _STALLED),
    "never_started": Phrase("issued {operation}, but the device never came to it", _STALLED),
    "moving_backlog": Phrase(
        "{operation} timed out in the queue, while the devices were still finishing earlier operations",
        "The host runs more than a timeout ahead of its device. Raise the timeout, or wait for a result now and then.",
    ),
    "failed_without_cause": Phrase("{operation} failed, though no rank died or disagreed", _TRANSPORT),
    "ended_on_some": Phrase("{operation} ended on {completed:ranks}, and on no other rank", _TRANSPORT),
    "all_entered": Phrase("all ranks entered {operation} with equal arguments, and none finished", _TRANSPORT),
    "raised_into_a_wait": Phrase(
        "went into {own} while dealing with an exception, and the others wait in {operation}",
        "Mend the exception. Make no collective call in an except or finally block, which one rank can enter alone.",
    ),
    "different_devices": Phrase(
        issued_on_group,
        "Pass tensors on the same type of device on every rank. Before any CUDA operation, give a barrier device_ids.",
    ),
    "different_calls_and_devices": Phrase(issued_on_group, SAME_ORDER),
    "against_majority_order": _OUT_OF_ORDER,
    "wrong_peer": _LEFT_ITS_HABIT,
    "stray_transfer": Phrase(
        "issued {operation}, which no peer expects, while rank {due.rank} waits for it", _UNMATCHED
    ),
    "added_or_skipped_transfer": _LEFT_ITS_HABIT,
    "against_own_order": _OUT_OF_ORDER,
    "against_sibling_order": _OUT_OF_ORDER,
    "cycle": Phrase("wait for each other, in a cycle of {length:,} operations", _crossed),
    "named_by_job": Phrase(
        lambda fault: (
            ("had the blame in" if fault.culprits else "this was") + " the job's own verdict, which had more traces"
        ),
        "Read the job's log, or analyze the traces of all hosts together.",
    ),
    "shifted_transfers": _LEFT_ITS_HABIT,
    "transfers_of_different_steps": Phrase(
        "a send and a receive of different steps were paired, so one rank has made a transfer too many or too few",
        "Compare the two ranks' calls before these, with `frnccl show`.",
    ),
    "shared_gpu": Phrase(
        "used the same GPU as rank {owner} in {operation}",
        "Give each rank a GPU of its own: call torch.cuda.set_device(local_rank) before the first CUDA operation.",
    ),
}

FACTS: dict[str, FactPhrase] = {
    "vanished": "vanished, as after SIGKILL or os._exit",
    "died_of_signal": "died of {signal:signal}",
    "signalled_by_launcher": "died of {signal:signal} from its launcher",
    "signalled_by_other": "died of {signal:signal} from another process",
    "signalled_by_self": "died of {signal:signal} from itself",
    "got_signal": "got {signal:signal}",
    "handled_signal": "got {signal:signal} and {ending}",
    "raised": lambda message: "raised {message:headline}" if message else "raised an exception",
    "exited": "exited with status {status}",
    "exited_after_failure": "exited after the failure",
    "raised_at": "It was raised at {place}.",
    "owing_thread": "The call is due from its thread {name}, which is at {stack:site}.",
    "called_after_signal": "It made its next call only after {signal:signal}: {call:call}, at {call:path}.",
    "lost_thread": "It lacks the thread {name}, which the others have. If that has raised, the rank's log says why.",
    "after_signal": "It had been sent {signal:signal}, and the rest of the job had not.",
    "no_further_call": lambda last: "no further call" + (" after {last:call}, at {last:place}" if last else ""),
    "on_device": "{name} on {device}",
    "waiting_for": "waiting for {ranks:ranks}",
    "may_wait_in_transfer": "Stock Gloo dumps may hold no sends or receives, so the rank may itself be waiting in one.",
    "may_be_cut_off": "A rank with no trace may never have started, be dead, or be on a host that is merely cut off.",
    "cuda_not_answering": "CUDA has stopped answering in that process.",
    "hosts": "Hosts: {hosts:names}.",
    "more_operations": "{count:,} more operations are in the same state.",
    "quote": "{message:headline}",
    "arguments_unknown": "Stock dumps hold no roots, reductions or splits, and may not show a GPU that is stuck.",
}
