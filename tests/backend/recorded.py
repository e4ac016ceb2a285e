"""Reading back, inside a rank, what its calls have recorded."""

import contextlib
import time

import numpy as np

from frnccl.backend import extension
from frnccl.trace.layout import Op, Outcome
from frnccl.trace.native import parse_trace, read_trace


def own_trace():
    return parse_trace(extension.load().snapshot())


def traces_of(job):
    return sorted(map(read_trace, job.run_dir.glob("*.frnccl")), key=lambda trace: trace.rank)


def operations(trace, after=0):
    """The records of what the user called, without those of connecting and teardown."""
    records = trace.records()
    return records[(records["id"] > after) & ~np.isin(records["kind"], [Op.CONNECT, Op.DESTROY])]


class Recorded:
    trace = None
    records = None

    def __getitem__(self, field):
        return self.records[field].tolist()

    def signatures(self):
        return [self.trace.signature(reference) for reference in self["signature"]]

    def sizes(self, side):
        return [[tensor.sizes for tensor in getattr(signature, side)] for signature in self.signatures()]

    def stacks(self):
        return [self.trace.stack(reference) for reference in self["stack"]]


@contextlib.contextmanager
def recording(me):
    """Yields an object that afterwards holds the block's records, once none is pending."""
    recorded, first = Recorded(), own_trace().last_record
    yield recorded
    me.synchronize()
    deadline = time.monotonic() + 10
    while True:
        recorded.trace = own_trace()
        recorded.records = operations(recorded.trace, first)
        if Outcome.PENDING not in recorded["outcome"]:
            return
        assert time.monotonic() < deadline, f"still pending: {recorded.records}"
        time.sleep(0.01)
