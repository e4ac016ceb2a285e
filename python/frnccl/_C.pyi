"""What csrc/bindings defines. Other modules reach it through frnccl.backend.extension."""

from collections.abc import Callable, Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Backend, Store

# bindings/trace.cpp

def set_step(step: int, /) -> None: ...
def snapshot() -> bytes | None: ...
def save_trace(path: str, /) -> None: ...
def print_line(text: str, /) -> None: ...
def trace_path() -> str | None: ...
def run_directory() -> str | None: ...
def note_hardware_from(probe: int, /) -> None: ...
def note_interpreter_exit(exception: bytes, flags: int, wants_verdict: bool) -> None: ...
def is_own_error(text: bytes, /) -> bool: ...

# bindings/session.cpp

class Command:
    def __init__(self, arguments: Sequence[bytes], environment: Sequence[bytes], /) -> None: ...

class RecorderConfig:
    def __init__(
        self,
        path: bytes,
        copy_path: bytes,
        capacity: int,
        rank: int,
        world_size: int,
        attempt: int,
        run: str,
        job: bytes,
        stall_ms: int,
        startup_ms: int,
        hash_every: int,
    ) -> None: ...

class NcclSettings:
    def __init__(
        self,
        error_handling: int,
        blocking_wait: bool,
        timing: bool,
        high_priority: bool,
        nonblocking: bool,
        nan_check: bool,
        ranks_per_root: int,
    ) -> None: ...

class DiagnosisSettings:
    def __init__(
        self,
        stall: timedelta,
        startup: timedelta,
        idle: timedelta,
        reports_slow: bool,
        writes_stock_dump: bool,
        has_hook: bool,
        error_file: bytes,
        node: bytes,
    ) -> None: ...

class Session:
    def __init__(
        self,
        store: Store,
        recorder: RecorderConfig,
        token: str,
        has_cuda: bool,
        exits_on_failure: bool,
        pair_routes: bool,
        request_pipe: bytes,
        helper: Command,
        diagnosis: DiagnosisSettings,
        store_is_encrypted: bool,
    ) -> None: ...
    def set_note(self, name: str, json: str, /) -> None: ...

def run_to_continue(rank: int, world_size: int, /) -> str | None: ...

# bindings/module.cpp

class CommunicatorOptions:
    is_high_priority_stream: bool
    def __init__(self) -> None: ...

class ProcessGroupFRNCCL(Backend):
    """Only what frnccl's own Python uses. docs/api.md has the rest."""

    @property
    def _session(self) -> Session: ...
    @property
    def _global_ranks(self) -> list[int]: ...
    @property
    def _in_coalescing_window(self) -> bool: ...
    @property
    def _is_closed(self) -> bool: ...
    def _allow_idle(self) -> None: ...
    def _connect_if_cuda_is_used(self) -> None: ...
    def _register_segment(self, device: int, address: int, size: int, as_window: bool, /) -> bool: ...
    def _deregister_segment(self, address: int, /) -> None: ...
    def _call_at_shutdown(self, callback: Callable[[], object], /) -> None: ...

def create_group(
    session: Session,
    ranks: Sequence[int],
    rank: int,
    timeout: timedelta,
    name: str,
    desc: str,
    serves_cpu: bool,
    options: CommunicatorOptions,
    settings: NcclSettings,
) -> ProcessGroupFRNCCL: ...

# bindings/digests.cpp

def configure_digest_log(config: RecorderConfig, window_first: int, window_size: int, /) -> None: ...
def note_loss_scaler(updated: bool, /) -> None: ...
def expect_addresses() -> None: ...

# bindings/graphs.cpp and bindings/memory.cpp

def watch_graphs(cls: type) -> None: ...
def allocator_functions() -> tuple[int, int]: ...
def allocation_order(address: int, /) -> int: ...
