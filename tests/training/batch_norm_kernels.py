"""SyncBatchNorm's local arithmetic, for the simulator. These operators have no CPU kernel that it could borrow."""

import functools
import warnings

import torch


def _per_channel(values, like):
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(tensor):
    return [dim for dim in range(tensor.dim()) if dim != 1]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    counts = counts.float()
    shares = (counts / counts.sum()).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * counts.sum() / (counts.sum() - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    normal = (x - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (normal if bias is None else normal + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted):
    total = gradient.float().sum(_other_dims(x))
    moment = (gradient * (x - _per_channel(mean, x))).sum(_other_dims(x))
    dtype = x.dtype if weight is None else weight.dtype
    return total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, total, moment, counts):
    slope = _per_channel(moment * invstd**2, x) * (x - _per_channel(mean, x))
    centred = gradient - (_per_channel(total, x) + slope) / counts.sum()
    return (centred * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)


@functools.cache  # Also keeps the library, and so its kernels, alive.
def register():
    library = torch.library.Library("aten", "IMPL", "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        for kernel in KERNELS:
            library.impl(kernel.__name__, kernel)
    return library
