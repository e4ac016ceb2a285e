"""A job's groups, and the calls that a training step makes on each pipeline stage."""

from dataclasses import dataclass
from typing import NamedTuple

from frnccl.trace.layout import NO_DTYPE, NO_REDUCTION, Op

AXES = ("default_pg", "tp", "dp", "pp", "ep")
FLOAT16, FLOAT32, BFLOAT16 = 5, 6, 15
SUM, MAX = 0, 4
ACTIVATION = (512, 2, 1024)
COMPUTE_NS = 4_000_000


class Call(NamedTuple):
    axis: str
    kind: Op
    function: str
    line: int
    shape: tuple = ()
    dtype: int = NO_DTYPE
    reduction: int = NO_REDUCTION
    peer: int = -1
    part: int = 0
    parts: int = 1
    syncs: bool = False
    """Whether a CUDA host waits for the device after this call."""
    misrouted: bool = False
    """Whether an all_to_all sends two peers other amounts than they expect."""
    flipped: bool = False
    """Whether its output is corrupted."""

    @property
    def channel(self):
        return (self.axis, self.kind, self.peer) if self.kind in (Op.SEND, Op.RECV) else (self.axis, None, -1)


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    """Divides dp."""
    layers: int = 2
    microbatches: int = 2

    @property
    def size(self):
        return self.tp * self.dp * self.pp

    def stage(self, rank):
        return rank // (self.tp * self.dp)

    def members(self, rank, axis):
        stride, count = {
            "default_pg": (1, self.size),
            "tp": (1, self.tp),
            "dp": (self.tp, self.dp),
            "pp": (self.tp * self.dp, self.pp),
            "ep": (self.tp, self.ep),
        }[axis]
        first = rank - rank // stride % count * stride
        return range(first, first + stride * count, stride)

    def uid(self, rank, axis):
        return 1 + AXES.index(axis) + len(AXES) * self.members(rank, axis)[0]

    def step(self, stage):
        calls = [Call("tp", Op.BROADCAST, "get_batch", 12, (2, 512), FLOAT32, peer=0)]
        for function, direction in (("forward", 1), ("backward", -1)):
            for _ in range(self.microbatches):
                calls += self._transfer(Op.RECV, stage - direction, function)
                calls += self._layer(function) * self.layers
                calls += self._transfer(Op.SEND, stage + direction, function)
        for part, shape in enumerate(((1024,), (64, 256), (8,))):
            calls.append(Call("dp", Op.ALL_REDUCE, "reduce_norms", 80, shape, FLOAT32, SUM, part=part, parts=3))
        calls.append(Call("default_pg", Op.ALL_REDUCE, "clip_grad_norm", 90, (2,), FLOAT32, SUM, syncs=True))
        return [call for call in calls if len(self.members(0, call.axis)) > 1]

    def _transfer(self, kind, peer, function):
        line = 20 if kind == Op.RECV else 70
        return [Call("pp", kind, function, line, ACTIVATION, BFLOAT16, peer=peer)] if 0 <= peer < self.pp else []

    def _layer(self, function):
        calls = [
            Call("dp", Op.ALL_GATHER_INTO_TENSOR, function, 30, (4096,), BFLOAT16),
            Call("tp", Op.ALL_REDUCE, function, 40, ACTIVATION, BFLOAT16, SUM),
            Call("ep", Op.ALL_TO_ALL_SINGLE, function, 45, (), BFLOAT16),
            Call("tp", Op.ALL_REDUCE, function, 50, ACTIVATION, BFLOAT16, SUM),
        ]
        if function == "backward":
            calls.append(Call("dp", Op.REDUCE_SCATTER_TENSOR, function, 60, (4096,), BFLOAT16, SUM))
        return calls


def expert_splits(group_rank, size, misrouted):
    """The rows that an all_to_all sends to each peer, and those that it expects from each."""
    sent = [(3 * group_rank + 5 * peer) % 7 + 1 for peer in range(size)]
    received = [(3 * peer + 5 * group_rank) % 7 + 1 for peer in range(size)]
    if misrouted:
        sent[(group_rank + 1) % size] += 1
        sent[(group_rank + 2) % size] -= 1
    return sent, received
