"""Finding out that communication has finished, without making the program wait for what it did not ask for.

A rank may start an operation whose peer answers only after this rank has done something else. So the only waits here
that have no time limit are those that the program itself has made or is about to make.
"""

import abc
import inspect
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_work

from frnccl.debug_mode._operators import Invocation

# How long a collective is awaited at its call. Giving up costs nothing but this delay: the hash is then taken later.
CALL_PATIENCE_S = 1.0
# How long it is awaited when giving up would lose the hash.
LAST_PATIENCE_S = 10.0
_POLL_INTERVAL_S = 0.001


class Completion(abc.ABC):
    """The end of one operation. Each method that returns True promises that its outputs can be read now."""

    @abc.abstractmethod
    def wait(self, patience_s: float) -> bool:
        """Waits for at most this long. With no patience, it only looks."""

    def at_call(self) -> bool:
        """The operator has just returned."""
        return False

    def before_use(self) -> bool:
        """The program is about to use an output, so it has waited, unless it has a race."""
        return self.wait(LAST_PATIENCE_S)


def c10d_completion(invocation: Invocation, work: dist.Work | None, device: torch.device) -> Completion:
    backend = invocation.group._get_backend(device)
    if backend.name() == "fake":  # Its Work never reads complete, and there is nothing to wait for.
        return _Synchronous(None, device)
    blocks_host = device.type == "cpu" or backend.name() == "gloo"
    if blocks_host and invocation.is_receive and work is not None:
        return _HostReceive(work)
    # Our backend says whether a window is open, and gives each member a Work that can be trusted.
    in_own_window = getattr(backend, "_in_coalescing_window", None)
    window = _open_window()
    if work is None:
        is_queued = window is not None or invocation.is_receive
        return _Untracked(device, window) if is_queued else _Synchronous(None, device)
    if window is not None and in_own_window is None and not blocks_host:
        return _Untracked(device, window)  # NCCL's classic backend calls a queued member complete.
    is_queued = window is not None or bool(in_own_window)
    if invocation.is_synchronous and not is_queued:
        return _Synchronous(work, device)
    patience_s = 0.0 if is_queued or invocation.is_receive else CALL_PATIENCE_S
    return (_HostCollective if blocks_host else _OnStream)(work, device, patience_s)


class FunctionalCompletion(Completion):
    """One output of a functional collective. Its Work is out of reach, in the registry behind `wait_tensor`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def before_use(self) -> bool:
        # This empties the registry, which makes the program's own wait a no-op: it must have nothing left to do.
        self._wait_for_tensor()
        return True

    def wait(self, patience_s: float) -> bool:
        if not patience_s:
            return False
        waiter = _BackgroundWait(self._wait_on_side_stream)
        if waiter.succeeded(patience_s):
            return True
        _register_work(self._tensor, waiter)  # In place of the Work that it took, for the program's own wait.
        return False

    def _wait_for_tensor(self) -> None:
        torch.ops._c10d_functional.wait_tensor(self._tensor)
        _drain_current_stream(self._tensor.device)

    def _wait_on_side_stream(self) -> None:
        if self._tensor.is_cpu:
            self._wait_for_tensor()
        else:
            with torch.Stream(self._tensor.device):
                self._wait_for_tensor()


def after_wait_tensor(tensor: torch.Tensor, callback: Callable[[], None]) -> None:
    """Runs the callback inside `wait_tensor`, which DebugMode does not see when a tensor subclass calls it."""
    _register_work(tensor, _Callback(callback))  # A tensor's Works are awaited in the order of their registration.


class _Callback(dist.Work):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callbacks = [callback]

    def wait(self, timeout: object = None) -> bool:
        while self._callbacks:
            self._callbacks.pop()()
        return True


class _Synchronous(Completion):
    """Gloo has not finished when a synchronous operator returns: its caller waits. NCCL returns no Work."""

    def __init__(self, work: dist.Work | None, device: torch.device) -> None:
        self._work, self._device = work, device

    def at_call(self) -> bool:
        if self._work is not None:
            self._work.wait()
        _drain_current_stream(self._device)
        return True

    def wait(self, patience_s: float) -> bool:
        return True


class _HostReceive(Completion):
    """Gloo's receive finishes only inside `wait()`, and a second `wait()` hangs. That one call is the program's."""

    def __init__(self, work: dist.Work) -> None:
        self._work = work

    def wait(self, patience_s: float) -> bool:
        return self._work.is_completed()


class _Asynchronous(Completion):
    def __init__(self, work: dist.Work, device: torch.device, call_patience_s: float) -> None:
        self._work, self._device, self._call_patience_s = work, device, call_patience_s

    def at_call(self) -> bool:
        return bool(self._call_patience_s) and self.wait(self._call_patience_s)


class _HostCollective(_Asynchronous):
    """Polling is not enough for Gloo, whose reduce-scatter writes its output inside `wait()`."""

    _waiter: "_BackgroundWait | None" = None

    def wait(self, patience_s: float) -> bool:
        if self._waiter is None:
            if not patience_s and not self._work.is_completed():
                return False
            self._waiter = _BackgroundWait(self._wait_for_work)
            patience_s = patience_s or CALL_PATIENCE_S
        return self._waiter.succeeded(patience_s)

    def _wait_for_work(self) -> None:
        self._work.wait()
        _drain_current_stream(self._device)


class _OnStream(_Asynchronous):
    """Polled, because `wait()` would hold up the program's stream, and with it whatever the peers are waiting for."""

    def wait(self, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s
        while not self._work.is_completed():
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_INTERVAL_S)
        return True

    def before_use(self) -> bool:
        _drain_current_stream(self._device)  # Where the program's wait is, however late the peers are.
        return super().before_use()


class _Untracked(Completion):
    """A member of a coalescing window that has no usable Work. Only the program's next move shows that it is done."""

    def __init__(self, device: torch.device, window: object) -> None:
        self._device, self._window = device, window

    def before_use(self) -> bool:
        if self._is_queued():
            return False
        _drain_current_stream(self._device)
        return True

    def wait(self, patience_s: float) -> bool:
        if not patience_s or self._is_queued():
            return False
        if self._device.type == "cpu":
            return True
        return _BackgroundWait(lambda: torch.accelerator.synchronize(self._device)).succeeded(patience_s)

    def _is_queued(self) -> bool:
        return any(self._window is window for window in dist.distributed_c10d._world.pg_coalesce_state.values())


class _BackgroundWait(dist.Work):
    """Runs a blocking wait in a thread, so that it can be given up on. `Work.wait(timeout)` would fail the group."""

    def __init__(self, blocking_wait: Callable[[], object]) -> None:
        super().__init__()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(blocking_wait,), name="frnccl-hash", daemon=True)
        self._thread.start()

    def succeeded(self, patience_s: float) -> bool:
        """A failure is left for the program's own wait to raise."""
        self._thread.join(patience_s)
        return not self._thread.is_alive() and self._error is None

    def wait(self, timeout: object = None) -> bool:
        self._thread.join()
        if self._error is not None:
            raise self._error
        return True

    def _run(self, blocking_wait: Callable[[], object]) -> None:
        try:
            with torch.inference_mode():  # Gloo copies into outputs, which may be inference tensors or need grad.
                blocking_wait()
        except Exception as error:
            self._error = error


def _drain_current_stream(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def _open_window() -> object | None:
    """Identifies an open `_coalescing_manager`. Any group's counts, as NCCL holds back all of a thread's calls."""
    for window in dist.distributed_c10d._world.pg_coalesce_state.values():
        return window
    # The manager unlists itself before it issues the calls that it gathered, while its device's window is still open.
    manager = inspect.unwrap(dist.distributed_c10d._coalescing_manager).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not manager:
        frame = frame.f_back
    return object() if frame is not None and frame.f_locals["device"] else None
