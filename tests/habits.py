"""Things that training scripts do, each written once for the sharded model and the plain one.

A habit takes a `Script` and a random generator, and returns what the script would see, by name.
"""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType

import torch
from habit_models import Block, Model
from torch import nn
from training import own_rows, whole

import shardplan

OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.01),
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, foreach=True),
    # With the usual epsilon, Adam turns a zero gradient's rounding error into a whole update.
    lambda weights: torch.optim.AdamW(weights, lr=0.01, eps=1e-2),
    lambda weights: torch.optim.RMSprop(weights, lr=0.01, eps=1e-2),
]


class Script:
    """One side of a draw. `sharded` says which rows this rank reads, on both sides."""

    def __init__(self, model, sharded, names, source, make_optimizer, folder):
        self.model, self.names, self.source, self.folder = model, names, source, folder
        self.is_sharded, self._sharded = model is sharded, sharded
        self.optimizer = make_optimizer(model.parameters())
        self.shard, self.saved = sharded.data_shard, {}
        self.core = model.get_base_model() if hasattr(model, "peft_config") else model

    def parameter(self, chance):
        """None on the pipeline stages that do not hold it."""
        return dict(self.model.named_parameters()).get(chance.choice(self.names))

    def batch(self, chance, most_rows):
        """This side's inputs, and a function that takes this rank's rows of an output."""
        longest, replicas = self.source.config.batch.seq_len, self.shard.num_replicas
        rows = chance.choice([most_rows * replicas, chance.randint(1, most_rows * replicas)])
        # transformers predicts the next token, so it needs two.
        shortest = 1 if isinstance(self.core, Model) else 2
        length = chance.choice([longest, chance.randint(shortest, longest)])
        made = self.source.make_batch(rows, length, chance.randrange(1000))
        shares = [len(part) for part in torch.arange(rows).tensor_split(replicas)]
        tensors = {key: value for key, value in made.items() if torch.is_tensor(value)}

        def own(given):
            return own_rows(self._sharded, given, shares)

        inputs = own(tensors) if self.is_sharded else tensors
        if "weight" in made:
            inputs |= chance.choices(
                [{"weight": made["weight"]}, {"weight": chance.uniform(0.5, 1)}, {}], [8, 1, 1]
            )[0]
        return inputs, (lambda output: output if self.is_sharded else own({"": output})[""])


@dataclass(frozen=True)
class Habit:
    run: Callable
    needs: frozenset
    freezes: bool = False
    """Whether it changes which parameters are trained."""


HABITS = []


def habit(*needs, freezes=False, often=1):
    def add(run):
        HABITS.extend([Habit(run, frozenset(needs), freezes)] * often)
        return run

    return add


@habit(often=3)
def accumulates(script, chance):
    inputs, _ = script.batch(chance, script.shard.batch_size)
    if script.is_sharded:
        return {"loss": script.model.forward_backward(**inputs)}
    loss = script.model(**inputs)["loss"]
    loss.backward()
    return {"loss": loss}


@habit(often=3)
def trains(script, chance):
    seen = accumulates(script, chance)
    script.optimizer.step()
    script.optimizer.zero_grad(set_to_none=chance.random() < 0.7)
    return seen


@habit("one stage")
def adds_a_penalty(script, chance):
    inputs, _ = script.batch(chance, script.shard.micro_batch_size)
    penalty = chance.choice([lambda p: p.square().sum(), torch.norm, lambda p: (p[-1] ** 2).mean()])
    loss = script.model(**inputs)["loss"] + 0.01 * sum(map(penalty, script.model.parameters()))
    loss.backward()
    return {"loss": loss}


@habit("one stage")
def differentiates_for_one_weight(script, chance):
    inputs, _ = script.batch(chance, script.shard.micro_batch_size)
    trained = [p for p in script.model.parameters() if p.requires_grad]
    script.model(**inputs)["loss"].backward(inputs=[chance.choice(trained)])


@habit("own model", "one stage")
def embeds_in_the_script(script, chance):
    inputs, _ = script.batch(chance, script.shard.micro_batch_size)
    offset = 0.5 * script.core.embedding(inputs["input_ids"].flip(1))
    loss = script.model(**inputs, offset=offset)["loss"]
    loss.backward()
    return {"loss": loss}


@habit(often=2)
def evaluates(script, chance):
    inputs, own = script.batch(chance, script.shard.batch_size)
    with chance.choice([torch.no_grad, torch.inference_mode])():
        output = script.model(**inputs)
    return {"loss": output["loss"], "logits": own(output["logits"])}


@habit()
def switches_mode(script, chance):
    script.model.train(chance.random() < 0.5)


@habit("own model")
def switches_one_blocks_mode(script, chance):
    block = chance.choice(script.core.blocks)
    block.dropout.p = 1.0
    block.train(not block.training)


@habit(freezes=True)
def freezes_or_thaws(script, chance):
    parameter = script.parameter(chance)
    if parameter is not None:
        parameter.requires_grad_(not parameter.requires_grad)


@habit()
def clips(script, chance):
    order, by_method = chance.choice([1, 2, torch.inf]), chance.random() < 0.5
    if script.is_sharded and by_method:
        return {"norm": script.model.clip_grad_norm_(0.1, order)}
    return {"norm": nn.utils.clip_grad_norm_(script.model.parameters(), 0.1, order)}


STATISTICS = [
    lambda t: t.norm().item(),
    lambda t: float(t.detach().abs().max()),
    lambda t: float(f"{t.pow(2).mean().sqrt():.8e}"),
    lambda t: t.detach().abs().cpu().numpy().sum(),
    lambda t: t.abs().sum(0).tolist(),
    lambda t: t.flatten().std().item(),
    lambda t: float(bool(t.isfinite().all())),
]


@habit(often=2)
def logs_statistics(script, chance):
    statistic, seen = chance.choice(STATISTICS), {}
    for name, parameter in script.model.named_parameters():
        seen[name] = statistic(parameter)
        if parameter.grad is not None:
            seen[f"{name}.grad"] = statistic(parameter.grad)
    return seen


EDITS = [
    lambda t: t.__setitem__(-1, 0),
    lambda t: t.data[1].zero_(),
    lambda t: t[..., ::2].mul_(0.5),
    lambda t: t.__setitem__(torch.rand(t.shape) < 0.3, 0.1),
    lambda t: t.copy_(0.3 * torch.randn(t.shape)),
    lambda t: t.add_(0.05 * torch.randn_like(t)),
    lambda t: t.clamp_(-0.2, 0.2),
    lambda t: nn.init.uniform_(t, -0.5, 0.5),
    lambda t: setattr(t, "data", t.data * 0.5),
    lambda t: setattr(t, "data", 0.3 * torch.randn(t.shape)),
]


@habit(often=3)
@torch.no_grad()
def edits(script, chance):
    tensor, edit = script.parameter(chance), chance.choice(EDITS)
    torch.manual_seed(chance.randrange(1000))
    if chance.random() < 0.3 and tensor is not None:
        tensor = tensor.grad
    if tensor is not None:
        edit(tensor)


@habit()
def evaluates_averaged_weights(script, chance):
    kept = [p.data for p in script.model.parameters()]
    for parameter in script.model.parameters():
        parameter.data = 0.9 * parameter.data
    seen = evaluates(script, chance)
    for parameter, data in zip(script.model.parameters(), kept, strict=True):
        parameter.data = data
    return seen


@habit("own model", often=2)
def sets_an_attribute(script, chance):
    block = chance.choice(script.core.blocks)
    changes = [
        (script.core, "temperature", chance.uniform(1, 3)),
        (block, "scale", chance.choice([0.5, 1.0, 2])),
        (block, "is_residual", not block.is_residual),
        (block.dropout, "p", 1.0 - block.dropout.p),
    ]
    setattr(*chance.choice(changes))


@habit("transformers")
def sets_an_attribute_of_attention(script, chance):
    chance.choice(script.core.model.layers).self_attn.scaling = chance.uniform(1, 9)


@habit()
def swaps_an_activation(script, chance):
    owners = [m for m in script.core.modules() if hasattr(m, "act") or hasattr(m, "act_fn")]
    owner = chance.choice(owners)
    name = "act" if hasattr(owner, "act") else "act_fn"
    wrapped = nn.Sequential(getattr(owner, name), nn.Tanh())
    setattr(owner, name, chance.choice([nn.Sigmoid(), nn.SiLU(), wrapped]))


@habit("own model")
def patches_a_forward(script, chance):
    block, factor = chance.choice(script.core.blocks), chance.uniform(0.5, 1)
    block.forward = MethodType(lambda self, hidden: factor * Block.forward(self, hidden), block)


@habit("own model")
def replaces_a_layer(script, chance):
    block, (group,) = chance.choice(script.core.blocks), script.optimizer.param_groups
    for removed in block.gain.parameters():
        group["params"] = [kept for kept in group["params"] if kept is not removed]
        script.optimizer.state.pop(removed, None)
    block.gain = nn.Identity()


@habit("adapters", freezes=True, often=2)
def switches_adapter(script, chance):
    script.model.set_adapter(chance.choice(["default", "other"]))


@habit("adapters", often=2)
def evaluates_the_base_model(script, chance):
    with script.model.disable_adapter():
        return evaluates(script, chance)


@habit("adapters", "one stage", often=2)
def evaluates_with_the_adapter_merged(script, chance):
    script.model.merge_adapter()
    seen = evaluates(script, chance)
    script.model.unmerge_adapter()
    return seen


def _state(script):
    return script.model.state_dict(), script.optimizer.state_dict()


def _restore(script, state):
    script.model.load_state_dict(state[0])
    script.optimizer.load_state_dict(state[1])


@habit()
def goes_back_to_a_copy(script, chance):
    state = copy.deepcopy(_state(script))
    seen = trains(script, chance)
    _restore(script, state)
    return seen


@habit()
def goes_back_to_a_file(script, chance):
    torch.save(_state(script), file := io.BytesIO())
    seen = trains(script, chance)
    file.seek(0)
    state = torch.load(file)
    _restore(script, state)
    return seen | state[0]


@habit()
def goes_back_to_a_checkpoint(script, chance):
    if not script.is_sharded:
        return goes_back_to_a_copy(script, chance)
    shardplan.save(script.folder, script.model, script.optimizer)
    seen = trains(script, chance)
    shardplan.load(script.folder, script.model, script.optimizer)
    return seen


def shows_its_state(script, chance):
    parameters = dict(script.model.named_parameters())
    gradients = {f"{name}.grad": whole(p.grad) for name, p in parameters.items()}
    return {name: whole(p.detach()) for name, p in parameters.items()} | gradients
