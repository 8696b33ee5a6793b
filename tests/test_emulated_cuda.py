"""The emulated device finds the faults that it is there to find, and passes correct code."""

from datetime import timedelta

import emulated_cuda
import pytest
import torch
import torch.distributed as dist
from pool import gpus, on_ranks


@pytest.fixture(autouse=True)
def _on_gpus():
    with gpus():
        yield


def fault_of(function, *args):
    try:
        function(*args)
        emulated_cuda.raise_faults()
    except RuntimeError as error:
        return str(error)
    return None


def double_on_a_side_stream(skipped):
    side, source = torch.cuda.Stream(), torch.ones(4, device="cuda")
    target = torch.empty(4, device="cuda")
    if skipped != "wait for the input":
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.mul(source, 2, out=target)
    if skipped == "keep the input":
        del source
    if skipped == "wait before reuse":
        source.zero_()
    if skipped != "wait for the result":
        torch.cuda.current_stream().wait_event(side.record_event())
    try:
        assert target.tolist() == [2] * 4
    finally:
        torch.cuda.synchronize()


def races():
    mistakes = None, "wait for the input", "wait for the result", "wait before reuse"
    found = []
    for skipped in (*mistakes, "keep the input"):
        found.append(fault_of(double_on_a_side_stream, skipped))
        torch.cuda.synchronize()
        fault_of(lambda: None)  # What the interrupted call freed on its way out.
    return found


def test_a_missing_wait_is_a_race():
    none, early_input, early_result, reused, freed = on_ranks(1, races)[0]
    assert none is None
    assert "aten::mul reads on stream" in early_input
    assert "aten::copy_ reads on stream 0 while aten::mul writes" in early_result
    assert "writes on stream 0 while aten::mul reads" in reused
    assert "freed for reuse while aten::mul reads" in freed


def pinned_before_and_after_a_sync():
    pinned = torch.zeros(2, pin_memory=True)
    pinned.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    early = pinned.isnan().all().item()
    torch.cuda.current_stream().synchronize()
    return early, pinned.tolist()


def test_the_host_sees_a_copy_only_after_waiting_for_it():
    assert on_ranks(1, pinned_before_and_after_a_sync) == [(True, [1, 1])]


def syncs_of_each():
    values = torch.arange(4.0, device="cuda")
    calls = [
        lambda: (values * 2).sum(),
        lambda: torch.ones(4).to("cuda", non_blocking=True),
        lambda: values[values.long()],
        lambda: values.sum().item(),
        lambda: values.cpu(),
        lambda: values[values > 1],
        lambda: values.nonzero(),
        lambda: torch.tensor([1.0], device="cuda"),
    ]
    counts = []
    for call in calls:
        emulated_cuda.take_host_syncs()
        call()
        counts.append(len(emulated_cuda.take_host_syncs()))
    return counts


def test_host_syncs_are_counted():
    assert on_ranks(1, syncs_of_each) == [[0, 0, 0, 1, 1, 1, 1, 1]]


def misuses():
    values = torch.ones(2, device="cuda")
    state = torch.get_rng_state()
    torch.rand(2, device="cuda")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.empty(2, device="cuda").isnan().all()
    mixed = fault_of(torch.add, values, torch.ones(2))
    on_host = fault_of(dist.all_reduce, torch.ones(2))
    work = dist.all_reduce(values, async_op=True)
    early = fault_of(values.sum)
    work.wait()
    values.untyped_storage().resize_(0)
    return mixed, on_host, early, fault_of(values.sum)


def test_what_a_gpu_would_refuse_or_get_wrong_is_refused():
    mixed, on_host, early, freed = on_ranks(2, misuses)[0]
    assert "same device" in mixed
    assert "device type cpu" in on_host
    assert "while all_reduce writes" in early
    assert "freed memory" in freed


def both_send_first(is_batched):
    group, peer = dist.new_group(timeout=timedelta(seconds=2)), 1 - dist.get_rank()
    sent, received = torch.full((2,), 1.0 + dist.get_rank(), device="cuda"), torch.zeros(2).cuda()
    operations = [
        dist.P2POp(dist.isend, sent, peer, group),
        dist.P2POp(dist.irecv, received, peer, group),
    ]
    if is_batched:
        works = dist.batch_isend_irecv(operations)
    else:
        works = [each.op(each.tensor, peer, group) for each in operations]
    for work in works:
        work.wait()
    return received.tolist()


def test_one_communicator_runs_its_operations_in_order():
    assert on_ranks(2, both_send_first, True) == [[2, 2], [1, 1]]
    with pytest.raises(AssertionError, match=r"Timed out|closed"):
        on_ranks(2, both_send_first, False)
