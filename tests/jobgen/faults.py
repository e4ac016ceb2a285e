"""The faults that can be planted. Each edits one rank's program at one call."""

from collections.abc import Callable
from typing import NamedTuple

from frnccl.trace.layout import NO_REDUCTION, Op
from jobgen.program import BFLOAT16, FLOAT16, FLOAT32, MAX


class Fault(NamedTuple):
    kinds: tuple
    """The verdicts that are right."""
    fits: Callable
    """Given a call and the size of its group, whether the fault can happen there and have one clear culprit."""
    plant: Callable
    silent: bool = False


def _first_part(call, size):
    return call.part == 0


def _outvoted(*kinds):
    return lambda call, size: size > 2 and call.kind in kinds and call.parts == 1


def _stop_host(rank, position):
    del rank.calls[position:]


def _stop_device(rank, position):
    rank.device_stops_at = position


def _cut_link(rank, position):
    rank.link_fails_at = position


def _edit(change):
    def plant(rank, position):
        call = rank.calls[position]
        rank.calls[position] = call._replace(**change(call))

    return plant


def _broadcast_instead(call):
    return {"kind": Op.BROADCAST, "peer": 0, "reduction": NO_REDUCTION, "line": call.line + 2}


_REDUCTIONS = _outvoted(Op.ALL_REDUCE, Op.REDUCE_SCATTER_TENSOR)

FAULTS = {
    "missing": Fault(("missing_rank",), _first_part, _stop_host),
    "frozen": Fault(("missing_rank",), _first_part, _stop_host),
    "killed": Fault(("dead_rank",), _first_part, _stop_host),
    "raised": Fault(("dead_rank",), _first_part, _stop_host),
    "no_trace": Fault(("dead_rank",), _first_part, _stop_host),
    "stalled": Fault(("stalled_rank",), _first_part, _stop_device),
    "transport": Fault(("transport",), _first_part, _cut_link),
    "op": Fault(("op_mismatch",), _REDUCTIONS, _edit(_broadcast_instead)),
    "shape": Fault(("shape_mismatch",), _REDUCTIONS, _edit(lambda call: {"shape": (3, *call.shape)})),
    "root": Fault(("arg_mismatch",), _outvoted(Op.BROADCAST), _edit(lambda call: {"peer": 1})),
    "splits": Fault(("arg_mismatch",), _outvoted(Op.ALL_TO_ALL_SINGLE), _edit(lambda call: {"misrouted": True})),
    "wrong_peer": Fault(
        ("p2p_unmatched",),
        lambda call, size: size > 3 and call.kind == Op.SEND and call.function == "forward" and call.peer < size - 1,
        _edit(lambda call: {"peer": call.peer + 1}),
    ),
    "dtype": Fault(
        ("dtype_mismatch",),
        _REDUCTIONS,
        _edit(lambda call: {"dtype": {BFLOAT16: FLOAT16, FLOAT32: 3}[call.dtype]}),
        silent=True,
    ),
    "reduction": Fault(("arg_mismatch",), _REDUCTIONS, _edit(lambda call: {"reduction": MAX}), silent=True),
    "member": Fault(
        ("shape_mismatch",),
        lambda call, size: size > 2 and call.part == 1,
        _edit(lambda call: {"shape": call.shape[::-1]}),
        silent=True,
    ),
    "bit_flip": Fault(("data_mismatch",), _outvoted(Op.ALL_REDUCE), _edit(lambda call: {"flipped": True}), silent=True),
    "straggler": Fault(("straggler",), _first_part, lambda rank, position: None, silent=True),
}
