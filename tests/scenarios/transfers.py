"""Sends and receives that do not meet."""

import torch
import torch.distributed as dist

from tests.scenarios.catalog import CPU, CUDA, reduce, scenario


def relay(rank, device, *, receives=1, sends=1, source=None, tag=0, size=8):
    """One stage's part in passing a tensor from rank 0 to rank 3."""
    values = torch.ones(8, device=device)
    for _ in range(receives if rank > 0 else 0):
        dist.recv(values, rank - 1 if source is None else source)
        values.sum().item()
    for _ in range(sends if rank < 3 else 0):
        dist.send(values[:size], rank + 1, tag=tag)


@scenario("p2p_unmatched", [1], quick=CPU)
def a_stage_skips_its_send(rank, device):
    for step in range(5):
        relay(rank, device, sends=(rank, step) != (1, 3))
        reduce(device)


@scenario("p2p_unmatched", [3])
def a_stage_skips_its_receive(rank, device):
    for step in range(5):
        relay(rank, device, receives=(rank, step) != (3, 3))
        reduce(device)


@scenario("p2p_unmatched", [0], quick=CUDA)
def a_stage_sends_twice(rank, device):
    for step in range(5):
        relay(rank, device, sends=1 + ((rank, step) == (0, 3)))
        reduce(device)


@scenario("p2p_unmatched", [2])
def a_stage_receives_twice(rank, device):
    for step in range(5):
        relay(rank, device, receives=1 + ((rank, step) == (2, 3)))
        reduce(device)


@scenario("p2p_unmatched", [2])
def a_stage_receives_from_the_wrong_peer(rank, device):
    for step in range(5):
        relay(rank, device, source=0 if (rank, step) == (2, 1) else None)
        reduce(device)


@scenario("p2p_unmatched", [2])
def a_stage_has_the_wrong_peer_from_the_start(rank, device):
    relay(rank, device, source=0 if rank == 2 else None)
    reduce(device)


@scenario("p2p_unmatched", [1], devices=CPU)
def a_stage_sends_with_the_wrong_tag(rank, device):
    for step in range(5):
        relay(rank, device, tag=5 * ((rank, step) == (1, 3)))
        reduce(device)


@scenario("p2p_unmatched", [1])
def a_send_is_skipped_in_a_job_with_no_collectives(rank, device):
    for step in range(6):
        relay(rank, device, sends=(rank, step) != (1, 3))


@scenario("p2p_unmatched", [1])
def a_stage_runs_a_microbatch_fewer(rank, device):
    for step in range(4):
        for _ in range(3 if (rank, step) == (1, 2) else 4):
            relay(rank, device)
        reduce(device)


@scenario("p2p_unmatched", [2], quick=CUDA)
def the_wrong_neighbour_in_a_ring_exchange(rank, device):
    for step in range(5):
        outgoing, incoming = torch.ones(8, device=device), torch.ones(8, device=device)
        right = (rank + (2 if (rank, step) == (2, 3) else 1)) % 4
        pair = [dist.P2POp(dist.isend, outgoing, right), dist.P2POp(dist.irecv, incoming, (rank - 1) % 4)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        incoming.sum().item()


@scenario("shape_mismatch", says="no majority")
def a_stage_sends_a_shorter_tensor(rank, device):
    for step in range(5):
        relay(rank, device, size=4 if (rank, step) == (1, 3) else 8)
        reduce(device)


@scenario("deadlock", [0, 1, 2], world=3)
def everyone_in_a_ring_receives_first(rank, device):
    values = torch.ones(8, device=device)
    dist.recv(values, (rank - 1) % 3)
    dist.send(values, (rank + 1) % 3)


@scenario("deadlock", [2, 3], quick=CPU)
def one_pair_sends_first_on_both_sides(rank, device):
    values = torch.ones(1 << 18, device=device)
    for step in range(4):
        sends_first = rank % 2 == 0 or (rank, step) == (3, 2)
        for transfer in (dist.send, dist.recv) if sends_first else (dist.recv, dist.send):
            transfer(values, rank ^ 1)
        reduce(device)


@scenario("arg_mismatch", world=2, devices=CUDA, says="FRNCCL_P2P=group")
def a_batched_send_meets_a_lone_receive(rank, device):
    reduce(device)
    values = torch.ones(8, device=device)
    dist.recv(values, 0) if rank else dist.batch_isend_irecv([dist.P2POp(dist.isend, values, 1)])[0].wait()
    reduce(device)
