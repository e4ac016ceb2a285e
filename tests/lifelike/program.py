"""What each process of a planned job does: the traits of real jobs, around the training loop."""

import contextlib
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import frnccl
from tests.harness.exit import quick_exit
from tests.lifelike.trainer import LONG_TIMEOUT, STEPS_BEFORE_FAULT, Trainer, save_checkpoint

STALL_S = 2
CAUGHT_TIMEOUT = timedelta(seconds=3)
# What a signal handler does first, at whichever point of a step the signal has found its rank.
HANDLERS_CALLS = {
    "nothing": lambda: None,
    "barrier": dist.barrier,
    "gathers its state": lambda: dist.all_gather_object([None] * dist.get_world_size(), "state"),
    "destroys": dist.destroy_process_group,
}


def run_earlier_attempt(plan, rank, device):
    with quick_exit():
        if rank < plan.world:
            trainer = Trainer(plan, rank, device)
            trainer.start()
            trainer.meet("crash")
            if rank == plan.late:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)


def run(plan, rank, device):
    with quick_exit():
        trainer = Trainer(plan, rank, device)
        if plan.handler:
            signal.signal(signal.SIGTERM, lambda *_: on_sigterm(trainer))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
        serve_inference(trainer) if rank == plan.world else train(trainer)


def train(trainer):
    plan = trainer.plan
    trainer.start()
    last_calls = [trait(trainer) for name, trait in TRAITS.items() if name in plan.traits]
    trainer.train(STEPS_BEFORE_FAULT)
    if plan.fault != "none":
        trainer.train_into_fault()
    elif plan.ending != "finishes":
        trainer.train_until_stopped()
    if plan.fault == "none":  # After a fault, the rank that would release the listeners may never get here.
        for call in filter(None, last_calls):
            call()
    if plan.choose("destroys", (True, True, False)):
        dist.destroy_process_group()


def on_sigterm(trainer):
    if trainer.plan.handler != "sets_flag":
        HANDLERS_CALLS[trainer.plan.choose("the handler's call", list(HANDLERS_CALLS))]()
    match trainer.plan.handler:
        case "exits_0":
            sys.exit(0)
        case "exits_1":
            sys.exit(1)
        case "saves":
            save_checkpoint(0.5 * (trainer.rank == 0))
            sys.exit(0)
        case "sets_flag":
            trainer.stop_requested = True
        case "raises":
            raise RuntimeError("preempted")
        case "resignals":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)


def time_out(trainer, name, group):
    """The late rank stays away from an operation on `group` until the others have caught their timeout."""
    trainer.meet(f"before {name}")
    trainer.shorten_timeouts([group], CAUGHT_TIMEOUT)
    if trainer.rank != trainer.plan.late:
        with contextlib.suppress(RuntimeError):
            while True:  # On CUDA, it is the call after the one that timed out that raises.
                trainer.reduce(group, wait=True)
    trainer.meet(f"after {name}")


def recover(trainer):
    time_out(trainer, "recovery", dist.group.WORLD)
    init_again(trainer)


def init_again(trainer):
    dist.destroy_process_group()
    trainer.start()


def fail_a_probe(trainer):
    probe = trainer.new_group()
    trainer.reduce(probe, wait=True)
    time_out(trainer, "probe", probe)
    if trainer.plan.choose("destroys the probe", (True, False)):
        dist.destroy_process_group(probe)


def stall_harmlessly(trainer):
    trainer.train(1)
    time.sleep((2 * STALL_S + 1) * (trainer.rank == trainer.plan.late))
    trainer.train(1)


def use_many_tags(trainer):
    for tag in range(2200 * (trainer.rank < 2)):
        (dist.recv if trainer.rank else dist.send)(torch.ones(1), 1 - trainer.rank, tag=tag)


def make_many_groups(trainer):
    groups = [trainer.new_group() for _ in range(1100)]
    trainer.groups.append(groups[-1])


def wait_in_a_thread(trainer, name, call):
    """Every rank but the first waits in `call`. Returns what ends that, which some programs never call."""

    def wait():
        with contextlib.suppress(RuntimeError):
            call()

    thread = threading.Thread(target=wait if trainer.rank else None, daemon=True)
    thread.start()
    if trainer.plan.choose(f"releases the {name}", (True, True, False)):
        return thread.join if trainer.rank else call
    return None


def listen_for_commands(trainer):
    control = trainer.new_group(timeout=timedelta(hours=1))

    def command():
        if trainer.rank:
            return dist.recv(torch.ones(1), 0, group=control)
        return [dist.send(torch.ones(1), peer, group=control) for peer in range(1, trainer.plan.world)]

    command()
    return wait_in_a_thread(trainer, "listener", command)


def idle_by_design(trainer):
    says_so = trainer.plan.choose("allow_idle", (True, False))
    requests = trainer.new_group(timeout=timedelta(hours=1) if says_so else timedelta(days=365))
    if says_so:
        frnccl.allow_idle(requests)

    def request():
        dist.broadcast(torch.ones(1), 0, group=requests)

    request()
    return wait_in_a_thread(trainer, "server", request)


def own_store(trainer, name, hosts_it):
    if not hosts_it:
        return dist.TCPStore("127.0.0.1", int(trainer.store.get(name)))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    trainer.store.set(name, str(store.port))
    return store


def open_bridge(trainer, place):
    """Joins a world of the trainer's rank 0 and the engine. Returns what sends weights across."""
    store = own_store(trainer, "bridge", hosts_it=place == 1)
    bridge, _ = c10d._new_process_group_helper(
        2, place, [], c10d.Backend("frnccl"), store, group_name="weights", timeout=LONG_TIMEOUT
    )
    c10d._world.pg_group_ranks[bridge] = {0: 0, 1: 1}

    def send_weights():
        dist.broadcast(weights := trainer.ones(), src=0, group=bridge)
        weights.cpu()

    send_weights()
    return send_weights


def join_side_world(trainer):
    return open_bridge(trainer, 0) if trainer.rank == 0 else None


def serve_inference(engine):
    """Gets weights once as the trainer starts, and waits for them once more, until the trainer has finished."""
    dist.init_process_group("frnccl", store=own_store(engine, "engine", hosts_it=True), rank=0, world_size=1)
    engine.reduce(wait=True)
    receive_weights = open_bridge(engine, 1)
    receive_weights()
    dist.destroy_process_group()


# In the order in which they happen. Each may return what the rank calls if it gets to its end.
TRAITS = {
    "recovered": recover,
    "second_init": init_again,
    "failed_probe": fail_a_probe,
    "many_tags": use_many_tags,
    "many_groups": make_many_groups,
    "side_world": join_side_world,
    "listener": listen_for_commands,
    "idle_group": idle_by_design,
    "harmless_stall": stall_harmlessly,
}
