"""The config's keys, their defaults, and the checks within each section."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardplan.config.cluster import Cluster
from shardplan.config.problems import KeyProblem
from shardplan.config.section_checks import check_sections
from shardplan.config.targets import TARGETS, Target, TargetName
from shardplan.config.units import TYPED_BY_HAND, Count, parse_count
from shardplan.config.values import (
    MAX_MESH_AXES,
    check_axes,
    check_json_value,
    flatten_pins,
    hyphenated,
    one_of,
    parse_dims_mapping,
    parse_mesh,
)

Masking = Literal["none", "padded", "packed"]
Precision = Literal["bf16-mixed", "bf16", "fp32"]
Matmul = Literal["fp8", "mxfp8"]
FrozenPrecision = Literal["fp32", "bf16", "nf4"]
Optimizer = Literal[
    "adamw", "adamw-fused", "muon", "adam", "sgd", "sgd-momentum", "adamax", "adagrad", "rmsprop"
]
ContextAttention = Literal["auto", "all-to-all", "gather"]
Schedule = Literal["1f1b", "interleaved", "zero-bubble"]
Recompute = Literal["auto", "none", "full", "selective"]

MODEL_SOURCES = ("hf", "hf_type", "factory")
MAX_SAMPLES = 2**24
MAX_SEQ_LEN = 2**24
MAX_LOSS_CHUNKS = 4096
MAX_IMAGES = 1024
MAX_IMAGE_SIZE = 8192


def _check_reference(reference: str) -> str:
    if not re.fullmatch(r".+:[^\W\d][\w.]*", reference):
        raise ValueError(
            f'expected "file.py:function" or "package.module:function", got {reference!r}'
        )
    return reference


def _parse_count_or_auto(value: object) -> int | str:
    return "auto" if hyphenated(value) == "auto" else parse_count(value)


def _listed(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


_TOKEN_COUNT = re.compile(
    r"(?P<number>(\d+(_\d+)*|\d{1,3}(,\d{3})+)(\.\d+)?(e\+?\d{1,2})?)\s*(?P<suffix>[kmbt]?)"
)
_TOKEN_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def _parse_tokens(value: object) -> object:
    """People write them as 1e9, 1B or 1.4T."""
    if not isinstance(value, str):
        return value
    match = _TOKEN_COUNT.fullmatch(value.strip().lower())
    if match is None:
        raise ValueError(f"expected a number of tokens, such as 1e9 or 1B, got {value!r}")
    return float(match["number"].replace(",", "")) * _TOKEN_SUFFIXES[match["suffix"]]


def _in_a_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _at_most(limit: int) -> AfterValidator:
    """Beyond its limit a value is a slip that the search would take hours over. A stored plan has
    been searched already, so only a config is held to it."""

    def check(value: object, info: ValidationInfo) -> object:
        if info.context == TYPED_BY_HAND and isinstance(value, int) and value > limit:
            raise ValueError(f"{value:,} is above the limit of {limit:,}; check the number")
        return value

    return AfterValidator(check)


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Reference = Annotated[Text, AfterValidator(_check_reference)]
CountOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_parse_count_or_auto)]
BlockCounts = Annotated[list[NonNegativeInt], BeforeValidator(_in_a_list), Field(min_length=1)]
Pin = Annotated[list[list[int]], BeforeValidator(parse_dims_mapping)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


AnySection = TypeVar("AnySection", bound=Section)


class Lora(Section):
    """PEFT's LoRA adapters. All other weights are frozen."""

    rank: Count
    alpha: Annotated[float, Field(gt=0)] | None = None
    """By default twice the rank."""
    targets: Annotated[list[Text], BeforeValidator(_listed), Field(min_length=1)] | None = None
    """The last parts of the adapted modules' names. By default every linear layer but the head."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0


class ModelSpec(Section):
    """Where the model comes from. Paths are relative to the config's folder."""

    hf: Text | None = None
    """A Hugging Face hub id, folder or config.json."""
    hf_type: Text | None = None
    """A Hugging Face model type, built from `args` alone."""
    task: Annotated[Text, BeforeValidator(hyphenated)] | None = None
    """The Hugging Face head, such as causal-lm. Inferred when absent."""
    factory: Reference | None = None
    """`build(**args) -> nn.Module`."""
    inputs: Reference | None = None
    """`inputs(batch_size[, seq_len]) -> dict` of forward's keyword arguments."""
    transform: Reference | None = None
    """`wrap(model) -> model`, applied before tracing."""
    loss: Reference | None = None
    """`loss(output, batch) -> scalar`, where forward does not return one."""
    trust_remote_code: bool = False
    """Whether a Hugging Face repository's own Python code may run."""
    args: Annotated[dict[str, Any], AfterValidator(check_json_value)] = {}
    """Hugging Face config fields, or the factory's arguments."""
    lora: Lora | None = None
    in_hand: Text | None = None
    """The class of a model that was passed to `shardplan.make_plan`. No config can build it."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        given = [name for name in MODEL_SOURCES if getattr(self, name) is not None]
        if not given and not self.in_hand:
            raise ValueError('give one of hf, hf_type or factory, such as hf_type = "llama"')
        if len(given) > 1:
            raise ValueError(
                f"{' and '.join(given)} are set together, but a model has one source; keep one "
                "(on the command line, `--set model.KEY=` with no value removes a key)"
            )
        if self.factory and not self.inputs:
            raise KeyProblem(
                ("inputs",),
                'a factory needs example inputs; add inputs = "file.py:function", a function '
                "of the batch size that returns forward's keyword arguments",
            )
        for name in ("task", "trust_remote_code"):
            if self.factory and getattr(self, name):
                raise KeyProblem((name,), "applies to Hugging Face models only; remove it")
        return self


class Batch(Section):
    global_size: Annotated[Count, _at_most(MAX_SAMPLES)]
    """Samples per optimizer step, over the whole cluster."""
    seq_len: Annotated[Count, _at_most(MAX_SEQ_LEN)] | None = None
    """The longest sequence that the plan must hold."""
    micro_batches: Count | None = None
    """Per data rank and step. Searched when absent."""
    masking: Annotated[Masking, one_of(Masking)] = "none"
    document_len: Count | None = None
    """The typical length of a document in a packed row, by which attention's time is estimated.
    By default a row is priced as one document. Memory does not depend on it."""
    images: Annotated[Count, _at_most(MAX_IMAGES)] | None = None
    """The most images in one sample of a vision-language model. By default 1, or as many as
    `model.inputs` gives."""
    image_size: Annotated[Count, _at_most(MAX_IMAGE_SIZE)] | None = None
    """The longest side of an image in pixels, for a model that takes images of any size."""

    @model_validator(mode="after")
    def _check_document_len(self) -> Self:
        if self.document_len and self.masking != "packed":
            raise KeyProblem(("document_len",), 'applies only with masking = "packed"; remove it')
        return self

    @model_validator(mode="after")
    def _check_micro_batches(self) -> Self:
        if self.micro_batches and self.global_size % self.micro_batches:
            raise KeyProblem(
                ("micro_batches",),
                f"{self.micro_batches} does not divide global_size = {self.global_size}; "
                "choose a divisor, or remove the key to have it searched",
            )
        return self


class Train(Section):
    target: Annotated[TargetName, one_of(TargetName)] = "shardplan"
    """The trainer that will run the plan."""
    tokens: Annotated[float, BeforeValidator(_parse_tokens), Field(gt=0)] | None = None
    """Of the whole run, for its hours and its cost."""
    precision: Annotated[Precision, one_of(Precision)] = "bf16-mixed"
    """By default fp32 on a cpu cluster, and bf16-mixed on any other."""
    matmul: Annotated[Matmul, one_of(Matmul)] | None = None
    """The format of those matmuls that gain by it. By default the precision's own dtype."""
    optimizer: Annotated[Optimizer, one_of(Optimizer)] = "adamw"
    frozen_precision: Annotated[FrozenPrecision, one_of(FrozenPrecision)] | None = None
    """How frozen weights are stored. By default as trained ones are, but in bf16 where a model
    with `model.lora` or `forward_only` computes in bf16."""
    forward_only: bool = False
    """For a model that is not trained: a teacher, a reference or a reward model."""
    compile: bool = False
    """Whether `torch.compile` fuses the computation between collectives."""
    expert_imbalance: Annotated[float, Field(ge=1)] = 1.25
    """Under expert parallelism, the tokens that the busiest rank gets, over an even share."""
    expert_overlap: bool = True
    """Whether tokens travel to one half of a rank's experts while the other half computes."""

    @property
    def other_trainer(self) -> Target | None:
        return TARGETS.get(self.target)


class Search(Section):
    mesh: Annotated[list[int], BeforeValidator(parse_mesh)] | None = None
    """Devices along each axis, outermost (slowest) first. Searched when absent."""
    recompute: Annotated[Recompute, one_of(Recompute)] = "auto"
    recompute_blocks: BlockCounts | None = None
    """Under a recipe with full recomputation, the blocks that each pipeline stage recomputes, from
    its first. One number holds for all stages. By default all blocks are recomputed."""
    offload: bool = True
    """Whether activations may wait in host memory."""
    offload_optimizer: bool = False
    """Whether optimizer state may wait in host memory between its updates."""
    loss_chunks: Annotated[CountOrAuto, _at_most(MAX_LOSS_CHUNKS)] | None = None
    """The parts in which the output head and its loss are computed. When absent it is searched,
    except under a recipe or with `recompute` at none."""
    pipeline_stages: CountOrAuto = 1
    effort: Annotated[float, Field(gt=0)] = 1.0
    """Scales how much work the solver may do."""
    pin: Annotated[dict[str, Pin], BeforeValidator(flatten_pins)] = {}
    """Per parameter name or glob, the dims_mapping that its op computes with."""

    @model_validator(mode="after")
    def _check_pins(self) -> Self:
        for name, mapping in self.pin.items():
            check_axes(("pin", name), mapping, len(self.mesh) if self.mesh else MAX_MESH_AXES)
        return self


class RecipeAxis(NamedTuple):
    degree: str
    """The key of the degree that it is, or is part of."""
    size: int
    splits_experts: bool


class Degrees(Section):
    """How many ranks each kind of parallelism takes."""

    dp_replicate: Count = 1
    dp_shard: Count = 1
    tp: Count = 1
    cp: Count = 1
    pp: Count = 1
    ep: Count = 1
    """Carved out of the other axes, so not part of their product."""

    @property
    def axes(self) -> list[RecipeAxis]:
        """One stage's mesh, outermost first. Experts take the innermost ranks that they can: all
        of `tp` or none of it, and then any part of the other degrees."""
        axes, wanted = list[RecipeAxis](), self.ep
        for name in ("tp", "cp", "dp_shard", "dp_replicate"):
            degree = getattr(self, name)
            taken = 1 if name == "tp" and wanted % degree else math.gcd(wanted, degree)
            axes[:0] = RecipeAxis(name, degree // taken, False), RecipeAxis(name, taken, True)
            wanted //= taken
        return [axis for axis in axes if axis.size > 1]

    @property
    def mesh_shape(self) -> list[int]:
        return [axis.size for axis in self.axes] or [1]

    @property
    def data_ranks(self) -> int:
        return self.dp_replicate * self.dp_shard

    def describe(self) -> str:
        """Such as `DP 4 × TP 8 × PP 2`, or `DP 64, EP 8`."""
        named = {"DP": self.data_ranks, "CP": self.cp, "TP": self.tp, "PP": self.pp}
        words = " × ".join(f"{name} {degree}" for name, degree in named.items() if degree > 1)
        if self.ep > 1:
            words += f", EP {self.ep}"
        return words or "DP 1"


class Recipe(Degrees):
    """A hand-written layout, to price and apply in place of a search."""

    cp_attention: Annotated[ContextAttention, one_of(ContextAttention)] = "auto"
    """Whether attention trades the sequence for heads, or gathers keys and values. By default it
    trades where the heads divide evenly."""
    sequence_parallel: bool = False
    zero_stage: Annotated[Literal[1, 2, 3], BeforeValidator(parse_count)] = 3
    """What is sharded over `dp_shard` and `cp`."""
    virtual_stages: Count = 1
    schedule: Annotated[Schedule, one_of(Schedule)] | None = None
    """By default interleaved if there are several virtual stages, and else 1F1B."""
    stage_blocks: BlockCounts | None = None
    """The blocks in each virtual stage. By default the cuts balance the stages' times."""
    offload_inputs: bool = False
    """Whether the input of each block that is recomputed waits in host memory."""
    offload_optimizer: bool = False
    """For DeepSpeed: whether the host holds the optimizer's state, and runs its step."""
    bucket_size: Count | None = None
    """For DeepSpeed: the elements in its buffer for reducing gradients."""
    live_parameters: Count | None = None
    """For DeepSpeed's ZeRO-3: the most elements that are gathered at once."""
    defer_reduction: bool = False
    """For transformers: whether FSDP keeps whole gradients until the last micro-batch."""
    tp_overlap: bool = False
    """For Megatron and torchtitan: whether tensor-parallel collectives run inside the matmuls."""
    ep_overlap: bool = False
    """For Megatron: whether one micro-batch's all-to-alls run behind another's computation."""
    deepep: bool = False
    """For Megatron and torchtitan: whether DeepEP sends each token only once to each node."""


class Config(Section):
    model: ModelSpec
    batch: Batch
    cluster: Cluster
    train: Train = Field(default_factory=Train, validate_default=True)
    search: Search = Field(default_factory=Search, validate_default=True)
    recipe: Recipe | None = None

    @field_validator("train")
    @classmethod
    def _defaults_that_depend_on_others(cls, train: Train, info: ValidationInfo) -> Train:
        cluster, model = info.data.get("cluster"), info.data.get("model")
        if cluster and cluster.is_cpu and "precision" not in train.model_fields_set:
            train = train.model_copy(update={"precision": "fp32"})
        is_mostly_frozen = train.forward_only or (model and model.lora)
        if is_mostly_frozen and train.precision != "fp32" and train.frozen_precision is None:
            train = train.model_copy(update={"frozen_precision": "bf16"})
        if target := train.other_trainer:
            train = train.model_copy(update={"expert_overlap": False})
            train = _with_defaults(
                train,
                optimizer=target.optimizers[0],
                compile=target.fuses_kernels,
            )
        return train

    @field_validator("search")
    @classmethod
    def _search_only_what_can_run(cls, search: Search, info: ValidationInfo) -> Search:
        train = info.data.get("train")
        if train and train.forward_only:
            return search.model_copy(update={"recompute": "none", "offload": False})
        if train and (target := train.other_trainer):
            return _with_defaults(search, offload=False, loss_chunks=target.loss_chunks)
        return search

    @field_validator("recipe")
    @classmethod
    def _usual_zero_stage(cls, recipe: Recipe | None, info: ValidationInfo) -> Recipe | None:
        train = info.data.get("train")
        if recipe and train and (target := train.other_trainer):
            return _with_defaults(recipe, zero_stage=target.zero_stages[0])
        return recipe

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        check_sections(self)
        return self


def _with_defaults(section: AnySection, **defaults: object) -> AnySection:
    given = section.model_fields_set
    return section.model_copy(update={k: v for k, v in defaults.items() if k not in given})
