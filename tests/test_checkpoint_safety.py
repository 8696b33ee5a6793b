"""Checkpoints that are damaged, fail to be written, are written in a thread, or are old."""

import os
import resource
import shutil
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from harness import sharded
from pool import Pool, on_ranks
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemWriter
from training import (
    assert_close,
    assert_equal,
    batch_for,
    own_plan,
    own_rows,
    refused,
    source_of,
    tensors_of,
    whole,
    zoo_plan,
)

import shardplan
from shardplan.checkpoint import folder as checkpoint_folder
from shardplan.errors import is_lost_rank

RELEASED = Path(__file__).parent / "data/released/checkpoints"
RELEASED_LORA = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "vocab_size": 11,
}


class Run:
    def __init__(self, plan, seed=0, optimizer=torch.optim.AdamW):
        self.model, _, self.source = sharded(plan, seed)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = optimizer(trained, lr=0.01)

    def step(self, number=0):
        self.model.forward_backward(**own_rows(self.model, batch_for(self.source, number)))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, path, extra=None, **options):
        return shardplan.save(path, self.model, self.optimizer, extra, **options)

    def load(self, path):
        return shardplan.load(path, self.model, self.optimizer)

    def state(self):
        state = tensors_of(self.model)
        for index, entries in self.optimizer.state_dict()["state"].items():
            state |= {f"{index}.{key}": whole(value).clone() for key, value in entries.items()}
        return state


def folders(path):
    return len(list(path.glob("shards-*")))


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    # In a file of tensors, this is among the first chunk's values, past its zip headers.
    start = data.find(b"/data/0")
    data[(start // 64 + 2) * 64 if start > 0 else len(data) // 2] ^= 1
    path.write_bytes(data)


def _truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def _refuses_damage(plan, good, scratch, cases):
    run = Run(plan, seed=1)
    run.step()
    before = run.state()
    for number, (name, damage, message) in enumerate(cases):
        path = scratch / str(number)
        if dist.get_rank() == 0:
            shutil.copytree(good, path)
            damage(checkpoint_folder.committed_shards(path) / name)
        dist.barrier()
        with refused(f"damaged: .*{name} {message}"):
            run.load(path)
        assert_equal(run.state(), before)
        with refused(f"damaged: .*{name} {message}"):
            shardplan.export(path, scratch / "export")
    assert not (scratch / "export").exists()


def _saves_after_a_step(plan, path, optimizer=torch.optim.AdamW):
    run = Run(plan, optimizer=optimizer)
    run.step()
    run.save(path)
    run.step(1)
    return {name: tensor.numpy() for name, tensor in run.state().items()}


def test_damage_is_named_before_anything_is_overwritten(tmp_path):
    plan, changed = own_plan("Plain"), "does not match its checksum"
    on_ranks(2, _saves_after_a_step, plan, tmp_path / "good")
    names = "__0_0.distcp", "__1_0.distcp", "state.pt", ".metadata", "export.json"
    cases = [(name, _flip_a_bit, changed) for name in names]
    cases += [
        ("__1_0.distcp", _truncate, "is truncated"),
        ("__0_0.distcp", Path.unlink, "is missing"),
        ("checksums.json", Path.unlink, "is missing"),
        ("checksums.json", _truncate, "is not a list of checksums"),
    ]
    on_ranks(2, _refuses_damage, plan, tmp_path / "good", tmp_path, cases)


def test_damage_is_found_in_a_checkpoint_without_checksums(tmp_path):
    cases = [
        ("__1_0.distcp", _flip_a_bit, "is corrupt"),
        ("__0_0.distcp", _truncate, "is truncated"),
        ("state.pt", _truncate, "is corrupt"),
        (".metadata", _truncate, "cannot be read"),
    ]
    on_ranks(2, _refuses_damage, own_plan("Plain"), RELEASED / "full", tmp_path, cases)


def _expected(name, moment):
    tensors = load_file(RELEASED / f"{name}.safetensors")
    return {k.removeprefix(f"{moment}."): v for k, v in tensors.items() if k.startswith(moment)}


def _resumes_released(plan, name):
    run = Run(plan, seed=1)
    assert run.load(RELEASED / name) == {"step": 2}
    assert_equal(tensors_of(run.model), _expected(name, "saved"))
    # The step after it shows that the optimizer's state came too.
    run.step(2)
    assert_close(tensors_of(run.model), _expected(name, "saved") | _expected(name, "next"))


def test_the_first_releases_checkpoint_resumes_under_another_plan_and_exports(tmp_path):
    on_ranks(2, _resumes_released, own_plan("Plain", {"dp_replicate": 2}), "full")
    shardplan.export(RELEASED / "full", tmp_path)
    assert_equal(load_file(tmp_path / "model.safetensors"), _expected("full", "saved"))


def test_the_first_releases_lora_checkpoint_resumes_under_another_plan_and_exports(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    plan = zoo_plan("llama-lora", {"tp": 2}, RELEASED_LORA)
    on_ranks(2, _resumes_released, plan, "lora")
    assert shardplan.export(RELEASED / "lora", tmp_path) == [tmp_path, tmp_path / "adapter"]
    source = source_of(plan)
    model, batch = source.build_random(0), batch_for(source)
    model.load_state_dict(_expected("lora", "saved"), strict=False)
    logits = model(**batch).logits
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, logits)
    adapted = PeftModel.from_pretrained(model.unload(), tmp_path / "adapter")
    assert_close(adapted(**batch).logits, logits)


def _resumes_into_used_state(plan, path):
    run = Run(plan, seed=1, optimizer=torch.optim.Rprop)
    run.step(5)
    held = [state["prev"].data_ptr() for state in run.optimizer.state.values()]
    run.load(path)
    assert [state["prev"].data_ptr() for state in run.optimizer.state.values()] == held
    run.step(1)
    return {name: tensor.numpy() for name, tensor in run.state().items()}


def test_whole_optimizer_state_is_saved_with_the_tensors_and_loaded_in_place(tmp_path):
    plan = own_plan("Plain")
    expected = on_ranks(2, _saves_after_a_step, plan, tmp_path, torch.optim.Rprop)[0]
    shards = checkpoint_folder.committed_shards(tmp_path)
    assert "optimizer0.first.weight.prev" in checkpoint_folder.saved_tensors(shards)
    (pickled,) = torch.load(shards / "state.pt", weights_only=False)["optimizers"]
    assert pickled["whole"]["first.weight"].keys() == {"step"}
    for found in on_ranks(2, _resumes_into_used_state, plan, tmp_path):
        assert_equal(found, expected)


@contextmanager
def _files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = FileSystemWriter.write_data

    def limited(*arguments):
        # Only for this write, since the ranks' store is a file too.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(FileSystemWriter, "write_data", limited):
        yield


def _runs_out_of_room(plan, path):
    run = Run(plan)
    run.step()
    run.save(path, "first")
    if dist.get_rank() == 0:
        (path / "shards-0123456789ab").mkdir()  # As a kill leaves it.
    with _files_of_at_most(10_000) if dist.get_rank() else nullcontext():
        with refused("Rank 1: Cannot save to .*: there is no room"):
            run.save(path, "second")
        assert folders(path) == 1
        saving = run.save(path, "second", background=True)
        with refused("Rank 1: Cannot save to .*: there is no room"):
            saving.wait()
        assert folders(path) == 1
        run.save(path, "second", background=True)
        with refused("there is no room"):  # Nobody waited for it, so the next call says so.
            run.load(path)
    assert run.load(path) == "first"


def test_a_save_without_room_names_the_cause_and_leaves_nothing(tmp_path):
    on_ranks(2, _runs_out_of_room, own_plan("Plain"), tmp_path)


def _loses_a_rank(plan, path):
    run = Run(plan)
    run.save(path, "first")
    if dist.get_rank() == 1:
        with mock.patch.object(FileSystemWriter, "write_data", lambda *_: os._exit(0)):
            run.save(path, "second")
    with refused("Cannot save to .*: a rank was lost") as refusal:
        run.save(path, "second")
    return folders(path), is_lost_rank(refusal.value)


def test_a_rank_lost_during_a_save_is_named_as_the_cause(tmp_path):
    pool = Pool(2)
    try:
        # `pool.run` would give up when the rank dies, and not hear the other one out.
        for connection in pool._connections:
            connection.send((_loses_a_rank, (own_plan("Plain"), tmp_path), {}))
        assert pool._connections[0].poll(120)
        assert pool._connections[0].recv() == (True, (1, True))
    finally:
        pool.close()


def _trains_while_saving(plan, path):
    run, may_write, write = Run(plan), threading.Event(), FileSystemWriter.write_data
    run.step()
    run.save(path, "first")
    run.step(1)
    saved, extra = run.state(), {"step": 2}

    def held_back(*arguments):
        assert may_write.wait(60)
        return write(*arguments)

    with mock.patch.object(FileSystemWriter, "write_data", held_back):
        saving = run.save(path, extra, background=True)
        extra["step"] = 3
        run.step(2)
        assert not saving.done()
        assert len(shardplan.checkpoints(path)) == 1 and folders(path) == 2
        dist.barrier()
        may_write.set()
        assert run.load(path) == {"step": 2}
    assert saving.done() and folders(path) == 1
    assert_equal(run.state(), saved)


def test_a_save_in_the_background_holds_the_state_at_the_call(tmp_path):
    on_ranks(2, _trains_while_saving, own_plan("Plain"), tmp_path)


def _keeps_the_last(plan, path):
    run, states = Run(plan), []
    assert shardplan.checkpoints(path) == []
    with refused("keep=0"):
        run.save(path, keep=0)
    for step in range(4):
        run.step(step)
        states.append(run.state())
        run.save(path, step, keep=3 if step < 3 else None, background=step == 1)
    saves = shardplan.checkpoints(path)
    assert [run.load(save) for save in saves] == [3, 2, 1] and folders(path) == 3
    assert_equal(run.state(), states[1])
    if dist.get_rank() == 0:
        _truncate(saves[0] / "state.pt")
    with refused(f"or load the save before it, {saves[1]}"):
        run.load(path)
    run.save(path, 4, keep=1)
    assert folders(path) == 1
    with refused("not among the finished saves"):
        run.load(saves[1])


def test_the_last_saves_are_kept_and_each_loads(tmp_path):
    on_ranks(2, _keeps_the_last, own_plan("Plain"), tmp_path)


def _resumes_from_the_older(plan, path):
    model = sharded(plan)[0]
    for step in range(2):
        shardplan.save(path, model, extra=step, keep=2)
    shardplan.load(shardplan.checkpoints(path)[1], model)
    shardplan.save(path, model, extra=2)
    return [shardplan.load(each, model) for each in shardplan.checkpoints(path)]


def test_the_save_that_a_run_resumed_from_outlasts_one_that_it_passed_over(tmp_path):
    assert on_ranks(2, _resumes_from_the_older, own_plan("Plain"), tmp_path) == [[2, 0]] * 2
