"""Inputs that differ on every rank and at every position, and the comparison of results."""

import torch


def data(rank, count=6, dtype=torch.float32):
    """Small enough that sums over four ranks are exact in half precision."""
    return (torch.arange(count) + 16 * rank + 1).to(dtype)


def total(ranks, count=6):
    return sum(data(rank, count) for rank in ranks)


def blank(me, *shape, dtype=torch.float32):
    return me.tensor(torch.full(shape or (6,), -1).to(dtype))


def same(actual, expected):
    """Compares tensors, or lists of them, exactly."""
    __tracebackhide__ = True
    actual = [tensor.cpu() for tensor in actual] if isinstance(actual, list) else actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
