"""A script's own reads, edits and saves of parameters and gradients act on the whole tensors."""

import copy
import io
import os
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import long, sharded
from pool import Pool, gpus, on_ranks
from safetensors.torch import save, save_file
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from training import (
    assert_close,
    assert_equal,
    assert_step_matches,
    assert_training_matches,
    batch_for,
    grads_of,
    own_plan,
    own_rows,
    refused,
    tensors_of,
    zoo_plan,
)

from shardplan.checkpoint.materialize import shard_slices
from shardplan.runtime.apply import ranks_for
from shardplan.runtime.distributed.ranks import Ranks, join
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, sharded_parameter

# On a 2×2 mesh, 5 rows leave one rank of four with none, and 3 columns are cut unevenly.
LAYOUTS = [((), ()), ((0,), ()), ((), (1,)), ((1,), (0,)), ((0, 1), ()), ((), (0, 1))]


def _pairs(dtype=torch.float32):
    """A sharded parameter in each layout, with its plain twin."""
    ranks = join((2, 2), on_cpu=True)
    for seed, stored in enumerate(LAYOUTS):
        values = torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)).to(dtype)
        plain, placements = nn.Parameter(values), [Replicate()] * 2
        for dim, axes in enumerate(stored):
            for axis in axes:
                placements[axis] = Shard(dim)
        shard = values[shard_slices(values.shape, stored, ranks)].clone()
        yield sharded_parameter(shard.contiguous(), plain, placements, ranks), plain


ROWS, MASK = torch.tensor([4, 0]), torch.arange(15).view(5, 3) % 4 == 0
VALUES = torch.arange(15.0).view(5, 3)
READS = [
    *(lambda p, order=order: p.norm(order).item() for order in (0, 1, 2, 3, torch.inf, -torch.inf)),
    lambda p: [float(p.sum()), float(p.mean()), float(p.max()), float((-p.abs()).max())],
    lambda p: [p.abs().min().item(), p.std().item(), p.var().item(), p.median().item()],
    lambda p: [
        int((p > 0).sum()),
        int(p.argmax()),
        int(p.count_nonzero()),
        int((p > 0).long().max()),
    ],
    lambda p: [bool((p > 9).any()), bool((p < 9).all()), bool(p.norm() > 1), p[4, 2] in p],
    lambda p: [p.sum(0).tolist(), p.mean(1, keepdim=True).T.tolist()[0][:3], p.amax(0).tolist()],
    lambda p: [p.max(1).indices.tolist(), p.flatten().topk(5).indices.tolist()],
    lambda p: [(p > 0).float().mean().item(), p.double().sum().item(), p.quantile(0.3).item()],
    lambda p: [p.tolist(), p.detach().cpu().numpy().tolist(), np.array(p.data).tolist()],
    lambda p: [row.tolist() for row in p] + p[1:4, ::2].T.tolist() + p[ROWS].tolist(),
    lambda p: [*p[MASK].tolist(), *p[p > 0].tolist(), *torch.histc(p.data, 4).tolist()],
    lambda p: [
        *torch.linalg.svdvals(p).tolist(),
        *(p.T @ p[:, 0]).tolist(),
        *(p[0] @ p.T).tolist(),
    ],
    lambda p: [
        (p - VALUES).norm().item(),
        torch.dist(VALUES, p).item(),
        (p * VALUES[0]).sum().item(),
    ],
    lambda p: [torch.equal(p, p.clone()), torch.equal(p, VALUES), torch.allclose(p, p + 1)],
    lambda p: torch.tensor([p.detach().norm(), p.detach()[4, 2]]).tolist(),
    lambda p: p.detach().norm().unsqueeze_(0).tolist(),
    lambda p: [p.data.sum().full_tensor().item() if isinstance(p, DTensor) else p.sum().item()],
]


def _assert_same(found, expected, where):
    try:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    except AssertionError as error:
        raise AssertionError(f"{where}: {error}") from None


def _line(habit, parameter):
    return f"line {habit.__code__.co_firstlineno} with {parameter.placements}"


def _reads():
    for parameter, plain in _pairs():
        for read in READS:
            _assert_same(read(parameter), read(plain), _line(read, parameter))
        with torch.inference_mode():
            for read in READS:
                _assert_same(read(parameter), read(plain), _line(read, parameter))
        for show in ("{:.3f}".format, str):
            assert show(parameter.detach().max()) == show(plain.detach().max())
        assert str(parameter.data[4]) == str(plain.data[4])
    ours, plains = zip(*_pairs(), strict=True)
    for total in (
        lambda each: sum(p.norm() ** 2 for p in each).sqrt().item(),
        lambda each: torch.stack([p.abs().max() for p in each]).tolist(),
        lambda each: torch.stack(torch._foreach_norm(each, 1)).tolist(),
        lambda each: torch.cat([p.view(-1) for p in each]).norm().item(),
        lambda each: nn.functional.cosine_similarity(each[1], each[2]).tolist(),
        lambda each: [(a * b).sum().item() for a in each for b in each],
    ):
        _assert_same(total(ours), total(plains), total.__code__.co_firstlineno)
    for parameter, plain in _pairs(torch.bfloat16):
        assert parameter.sum().dtype == torch.bfloat16
        assert parameter.mean().item() == plain.mean().item()


def test_every_read_is_of_the_whole_tensor_in_every_layout():
    on_ranks(4, _reads)


def _finds_nan():
    for parameter, _ in _pairs():
        parameter.data[4, 2] = torch.nan
        assert parameter.isnan().any() and not torch.isfinite(parameter).all()
        assert parameter.abs().max().isnan() and parameter.norm(torch.inf).isnan()


def test_one_nan_is_seen_by_all_ranks():
    on_ranks(4, _finds_nan)


def _assign(index, value):
    def assign(p):
        p[index] = value

    return assign


def _swaps_rows(p):
    p.data[0], p.data[4] = p.data[4].clone(), p.data[0].clone()


def _edits_through_an_old_view(p):
    flat = p.data.view(-1)
    p.mul_(2)
    flat[7:] += flat[0]


def _swaps_data_and_back(p):
    kept = p.data
    p.data = VALUES.clone()
    p.data = kept + p.data


EDITS = [
    *(_assign(index, 0.5) for index in (3, -1, (slice(None), 1), slice(1, 4), ROWS, MASK, [1, 2])),
    *(_assign(3, VALUES[0]), _assign(ROWS, VALUES[:2]), _assign(..., VALUES)),
    *(_swaps_rows, _edits_through_an_old_view, _swaps_data_and_back),
    lambda p: p.data[2].zero_(),
    lambda p: p.T[1].add_(1),
    lambda p: p[3:].copy_(p[:3].mean(0)),
    lambda p: p.chunk(2)[1].mul_(3),
    lambda p: p.copy_(VALUES),
    lambda p: p.mul_(MASK).add_(VALUES[0]).clamp_(-1, 3),
    lambda p: p.masked_fill_(p > 0, 2).masked_fill_(MASK, 3),
    lambda p: p.div_(p.norm(dim=1, keepdim=True) + 1).sub_(p.mean()),
    lambda p: p.index_fill_(0, ROWS, 1).index_add_(0, ROWS, VALUES[:2]).fill_diagonal_(7),
    lambda p: torch.add(p, VALUES, out=p),
    lambda p: torch.cumsum(p.clone(), 0, out=p),
    lambda p: torch._foreach_lerp_([p], [VALUES], 0.25),
    lambda p: p.add_(torch.randn_like(p)),
    lambda p: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([p]).flip(0), [p]),
    *(nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_),
    *(nn.init.eye_, nn.init.zeros_),
]


@torch.no_grad()
def _edits():
    for number, edit in enumerate(EDITS):
        for parameter, plain in _pairs():
            placements = parameter.placements
            for each in (parameter, plain):
                torch.manual_seed(0)
                edit(each)
            assert parameter.placements == placements
            _assert_same(parameter.full_tensor(), plain.data, f"edit {number} with {placements}")


def test_every_edit_reaches_the_shards_in_every_layout():
    on_ranks(4, _edits)


@torch.no_grad()
def _draws_apart():
    torch.manual_seed(dist.get_rank())
    found = []
    for parameter, _ in _pairs():
        for edit in (
            nn.init.normal_,
            lambda p: p.add_(torch.randn_like(p)),
            lambda p: p.add_(torch.randn(5, 3)),
            lambda p: p[1].uniform_(),
            lambda p: setattr(p, "data", torch.randn(5, 3)),
        ):
            edit(parameter)
            found.append(parameter.tolist())
    return found


def test_replicas_stay_equal_when_ranks_draw_different_numbers():
    first, *others = on_ranks(4, _draws_apart)
    assert others == [first] * 3


def _zeroes_a_row_of_a_copy(p):
    copied = p.clone()
    copied[3] = 0
    return copied.square().sum()


def _sums_in_place(p, own):
    total = p.norm() * 1
    total += own * p[0, 0]
    return total


PENALTIES = [
    lambda p, own: own + p.square().sum(),
    lambda p, own: own * p.norm() + p.abs().mean(),
    lambda p, own: own.detach() * torch.norm(p) + own * torch.sum(p**2),
    lambda p, own: own + (VALUES * (p - VALUES) ** 2).sum(),
    lambda p, own: own + (p.T @ p - torch.eye(3)).norm(),
    lambda p, own: own + p[1:3].exp().sum() + p.std() + _zeroes_a_row_of_a_copy(p),
    lambda p, own: nn.functional.linear(own * VALUES, p).tanh().mean(),
    lambda p, own: nn.functional.embedding(ROWS, p).sum() * own,
]


def _penalties():
    """`own` stands for a loss that differs from rank to rank."""
    for penalty in PENALTIES:
        for parameter, plain in _pairs():
            owns = [torch.tensor(rank + 1.0, requires_grad=True) for rank in range(4)]
            own = owns[dist.get_rank()].detach().requires_grad_()
            for _ in range(2):
                penalty(parameter, own).backward()
                (sum(penalty(plain, each) for each in owns) / 4).backward()
            where = _line(penalty, parameter)
            assert parameter.grad.placements == parameter.placements, where
            _assert_same(parameter.grad.full_tensor(), plain.grad, where)
            assert type(own.grad) is torch.Tensor, where
            _assert_same(own.grad, 4 * owns[dist.get_rank()].grad, where)


def test_what_a_script_computes_from_a_weight_has_the_gradient_that_ddp_gives():
    on_ranks(4, _penalties)


def _penalty_in_a_step(plan):
    model, reference, source = sharded(plan)
    batch = batch_for(source)

    def penalty(each):
        return 0.1 * sum(p.square().sum() for p in each.parameters())

    gathered, gather = [], Ranks.all_gather

    def counted(ranks, tensor, axes):
        gathered.append(tensor.numel())
        return gather(ranks, tensor, axes)

    loss, expected = model(**own_rows(model, batch)), reference(**batch) + penalty(reference)
    with mock.patch.object(Ranks, "all_gather", counted):
        loss = loss + penalty(model)
        loss.backward()
    assert set(gathered) == {1}
    expected.backward()
    assert_close(loss, expected)
    assert_close(grads_of(model), grads_of(reference))
    for each in (model, reference):
        penalty(each).backward()
        each.first.weight.grad[7] = 0
        each.last.weight.grad = torch.ones(6, 11)
    assert_step_matches(model, reference, batch)


def test_a_weight_penalty_adds_its_gradient_and_gathers_no_weight():
    on_ranks(2, _penalty_in_a_step, own_plan("Plain"))


class _Lamb(torch.optim.Optimizer):
    """Written for plain tensors, in the ways that such optimizers are."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros(weight.shape))
            mean.lerp_(weight.grad.data, 0.5)
            ratio = weight.data.norm().item() / (mean.norm().item() + 1)
            weight.data.view(-1).sub_(mean.view(-1), alpha=0.1 * ratio)


def _other_optimizers(plan):
    from transformers.optimization import Adafactor

    def compiled(weights):
        optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    for kind in (_Lamb, Adafactor, compiled):
        assert_training_matches(plan, lambda model, kind=kind: kind(model.parameters()))


@long
def test_optimizers_that_know_nothing_of_shards_match():
    on_ranks(2, _other_optimizers, own_plan("Plain"))


def _through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def _assert_holds(model, reference):
    expected = tensors_of(reference)
    found = tensors_of(model)
    assert_close(found, {name: expected[name] for name in found})


def _train(model, reference, optimizers, batch):
    model.forward_backward(**own_rows(model, batch))
    output = reference(**batch)
    getattr(output, "loss", output).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _saves_and_loads(plan):
    model, reference, source = sharded(plan)
    both = model, reference
    optimizers = [torch.optim.Adam(each.parameters(), 0.01, eps=1e-3) for each in both]
    _train(model, reference, optimizers, batch_for(source))
    assert isinstance(model.state_dict()[next(model.named_parameters())[0]], DTensor)
    files = [_through_a_file(each.state_dict()) for each in both]
    assert {type(tensor) for tensor in files[0].values()} == {torch.Tensor}
    assert_close(*map(dict, files))
    copies = [copy.deepcopy(each.state_dict()) for each in both]
    states = [_through_a_file(optimizer.state_dict()) for optimizer in optimizers]
    for saved in (files, copies):
        _train(model, reference, optimizers, batch_for(source, 1))
        for each, optimizer, weights, state in zip(both, optimizers, saved, states, strict=True):
            each.load_state_dict(weights)
            optimizer.load_state_dict(copy.deepcopy(state))
        _train(model, reference, optimizers, batch_for(source, 2))
        _assert_holds(model, reference)
    assert all(isinstance(s["exp_avg"], DTensor) for s in optimizers[0].state.values())


def staged_plan():
    recipe = {"pp": 2, "dp_shard": 2}
    return zoo_plan("gpt2", recipe, {"num_hidden_layers": 2}, batch={"micro_batches": 2})


def test_a_state_dict_that_all_ranks_save_is_whole_and_loads_back():
    on_ranks(2, _saves_and_loads, own_plan("Plain"))
    on_ranks(4, _saves_and_loads, staged_plan())


def _other_ways_to_save(plan, folder):
    model, reference, _ = sharded(plan)
    with refused("full_tensor"):
        save_file(model.state_dict(), folder / "model.safetensors")
    with refused("full_tensor"):
        save({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()})
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "dcp").result()
    stock = {
        name: DTensor.from_local(
            p.to_local().detach().clone(),
            p.device_mesh,
            p.placements,
            shape=p.shape,
            stride=p.stride(),
        )
        for name, p in model.named_parameters()
    }
    files = [None, None]
    dist.all_gather_object(files, pickle.dumps(stock))
    for load in (
        lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "dcp"),
        lambda: model.load_state_dict(pickle.loads(files[dist.get_rank()])),
    ):
        for parameter in model.parameters():
            parameter.data.zero_()
        load()
        assert_equal(tensors_of(model), tensors_of(reference))
    with refused("saved by another rank"):
        model.load_state_dict(pickle.loads(files[0]))
    assert_equal(tensors_of(model), tensors_of(reference))


def test_safetensors_and_another_ranks_shards_are_refused_and_torchs_checkpoints_work(tmp_path):
    on_ranks(2, _other_ways_to_save, own_plan("Plain"), tmp_path)


ALONE = [
    lambda model: model.first.weight.norm().item(),
    lambda model: model.first.weight.full_tensor(),
    lambda model: model.first.weight.data[3].zero_(),
    lambda model: nn.init.normal_(model.gate.bias),
    lambda model: torch.save(model.state_dict(), io.BytesIO()),
    lambda model: model.load_state_dict(model.state_dict()),
]


def _alone_while_others_train(plan):
    model, reference, source = sharded(plan)
    batch = batch_for(source)
    for rank in range(2):
        for habit in ALONE:
            with refused("on all ranks"):
                if dist.get_rank() == rank:
                    habit(model)
                model.forward_backward(**own_rows(model, batch))
    with refused("something else"):
        (model.last if dist.get_rank() else model.first).weight.norm()
    norm = model.first.weight.norm()
    if dist.get_rank() == 1:
        assert norm.item() == pytest.approx(reference.first.weight.norm().item())
        assert "local_tensor" in repr(model.first.weight)
    assert_step_matches(model, reference, batch)


def test_what_one_rank_does_alone_is_refused_on_all_and_changes_nothing():
    on_ranks(2, _alone_while_others_train, own_plan("Plain"))


def _alone_at_a_barrier(plan):
    model, _, _ = sharded(plan)
    if dist.get_rank() == 0:
        with mock.patch.dict(os.environ, SHARDPLAN_SAVE_WAIT="0.2"), refused("did not join"):
            torch.save(model.state_dict(), io.BytesIO())
    dist.barrier()


def test_a_rank_that_saves_alone_does_not_wait_for_ever():
    pool = Pool(2)  # The timeout closes the ranks' connections, so they cannot be used again.
    pool.run(_alone_at_a_barrier, [own_plan("Plain")], {})
    pool.close()


def _across_stages(plan):
    model, reference, source = sharded(plan)
    batch = batch_for(source)
    with refused("on all ranks"):
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), io.BytesIO())
        model.forward_backward(**own_rows(model, batch))
    _train(model, reference, [], batch)
    for part, order in [("", 2), ("transformer.h", 1), ("transformer.ln_f", torch.inf)]:
        found, expected = (
            nn.utils.clip_grad_norm_(each.get_submodule(part).parameters(), 1e-3, order)
            for each in (model, reference)
        )
        assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        expected = reference.get_parameter(name).grad.norm().item()
        assert parameter.grad.norm().item() == pytest.approx(expected, rel=1e-3, abs=1e-9)
        found, expected = (
            nn.utils.clip_grad_norm_(each.get_parameter(name), 1e-5) for each in (model, reference)
        )
        assert found.item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-9)


def test_torchs_clipping_spans_the_stages_and_one_stage_cannot_save_alone():
    on_ranks(4, _across_stages, staged_plan())


@torch.no_grad()
def _edits_a_tied_weight(plan):
    model, _, _ = sharded(plan)
    torch.manual_seed(dist.get_rank())
    weight, found = model.lm_head.weight, []
    for edit in (nn.init.normal_, lambda p: p[3].uniform_(), lambda p: p.add_(torch.randn_like(p))):
        edit(weight)
        found.append(weight.tolist())
    return found


def test_the_stages_copies_of_a_tied_weight_stay_equal_under_random_edits():
    first, *others = on_ranks(4, _edits_a_tied_weight, staged_plan())
    assert others == [first] * 3


def _on_a_gpu(plan):
    from emulated_cuda import take_host_syncs

    model, reference, source = sharded(plan)
    _train(model, reference, [], batch_for(source))
    take_host_syncs()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 9)
    torch.optim.SGD(model.parameters(), lr=0, momentum=0.9).step()
    torch.optim.AdamW(model.parameters(), lr=0).step()
    assert take_host_syncs() == []
    assert_close(norm.cpu(), nn.utils.clip_grad_norm_(reference.parameters(), 9))
    for each in (model, reference):
        each.first.weight.data[7] = 1
        loss = torch.ones((), device=each.last.weight.device) * torch.norm(each.last.weight)
        (loss + each.first.weight.square().sum()).backward()
    for name, weight in model.named_parameters():
        expected = reference.get_parameter(name)
        assert_close(torch.from_numpy(weight.detach().cpu().numpy()), expected)
        assert weight.grad.cpu().norm().item() == pytest.approx(expected.grad.norm().item(), 1e-4)
    saved = _through_a_file({name: value.cpu() for name, value in model.state_dict().items()})
    assert_close(saved, dict(reference.state_dict()))
    model.load_state_dict(saved)
    assert_close({name: value.cpu() for name, value in tensors_of(model).items()}, saved)


def test_reads_edits_and_saves_work_on_cuda_and_an_update_makes_no_host_sync():
    with gpus():
        on_ranks(2, _on_a_gpu, own_plan("Plain", device="h100"))


def _leaves_strangers_alone(plan):
    sharded(plan)
    mesh = init_device_mesh("cpu", (2,))
    assert mesh == ranks_for(plan).device_mesh
    for kind in (torch.optim.Rprop, torch.optim.AdamW, partial(torch.optim.LBFGS, max_iter=0)):
        weight = nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)]))
        weight.grad = torch.ones_like(weight)
        optimizer = kind([weight])
        with mock.patch.object(ShardedTensor, "__torch_dispatch__", side_effect=AssertionError):
            try:
                optimizer.step(lambda: 0.0)
            except RuntimeError:
                assert kind is not torch.optim.AdamW  # DTensor has no rules for the others' ops.
        assert not vars(optimizer).keys() - vars(kind([weight])).keys()
        assert all(
            type(v) is DTensor
            for v in optimizer.state[weight].values()
            if torch.is_tensor(v) and v.dim()
        )
    assert torch.linalg.vector_norm(weight).placements[0].is_partial()


def test_other_dtensors_are_left_alone_even_on_an_equal_mesh():
    on_ranks(2, _leaves_strangers_alone, own_plan("Plain"))
