"""Registering a rule for one's own op, and checking it."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardplan.errors import InputError
from shardplan.ops import TensorSpec, WrongRuleError, check_rule, infer_sharding, register_rule
from shardplan.sharding.registry import FROM_USERS
from shardplan.sharding.rule import rule


@pytest.fixture(autouse=True)
def no_rules_left_behind():
    with mock.patch.dict(FROM_USERS):
        yield


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x @ weight + bias

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad, grad.sum(0)


class CentreGradient(torch.autograd.Function):
    """Pointwise in forward only."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(-1, keepdim=True)


@torch.library.custom_op("rule_tests::running_total", mutates_args=())
def running_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)


running_total.register_fake(lambda x, dim: torch.empty_like(x))
AFFINE_EXAMPLES = torch.randn(5, 7), torch.randn(7, 6), torch.randn(6)


def test_a_right_rule_passes():
    register_rule(Affine, "m k, k n, n -> m n", addends=[2])
    # Three factors on each of two lines of ranks, and nine pairs of them on the square.
    assert check_rule(Affine, *AFFINE_EXAMPLES) == {"function.Affine": 15}


def test_a_bias_added_on_every_rank_is_caught():
    register_rule(Affine, "m k, k n, n -> m n")
    with pytest.raises(WrongRuleError, match=r"With 'k' split .* output 0 has"):
        check_rule(Affine.apply, *AFFINE_EXAMPLES)


def test_a_rule_that_is_wrong_only_in_backward_is_caught():
    register_rule("function.CentreGradient", "rows d -> rows d")
    with pytest.raises(WrongRuleError, match=r"With 'd' split .* the gradient of input 0"):
        check_rule(CentreGradient, torch.randn(5, 6))
    register_rule(CentreGradient, "... _ -> ... _")
    check_rule(CentreGradient, torch.randn(5, 6))


@pytest.mark.parametrize(
    "op", [running_total, "rule_tests::running_total", torch.ops.rule_tests.running_total.default]
)
def test_a_rule_may_depend_on_the_arguments(op):
    def along_dim(call):
        dims = ["_" if d == call.args["dim"] else f"d{d}" for d in range(len(call.shape("x")))]
        return rule(call, ([dims], [dims]))

    register_rule(op, along_dim)
    check_rule(running_total, torch.randint(9, (5, 6)), 1)
    source = TensorSpec((4, 6), dims_mapping=[0, 1])
    result = infer_sharding("rule_tests.running_total.default", [source, 1], mesh=(2, 2))
    assert result.outputs[0].dims_mapping == [[0], []]


def test_nothing_to_check_is_not_a_pass():
    with pytest.raises(InputError, match=r"function\.Affine has no rule"):
        check_rule(Affine, *AFFINE_EXAMPLES)
    register_rule(CentreGradient, "... _ -> ... _")
    with pytest.raises(InputError, match="Nothing could be split"):
        check_rule(CentreGradient, torch.randn(1, 6))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("m k, k n -> m n", {}, "has 2 inputs"),
        ("m k, k n, m -> m n", {}, "disagrees"),
        ("m, k n, n -> m n", {}, "names 1 dims"),
        ("m k, k n, n -> m n", {"addends": ["bias"]}, "none of its arguments"),
    ],
)
def test_a_rule_that_does_not_fit_the_call_is_explained(spec, options, message):
    register_rule(Affine, spec, **options)
    with pytest.raises(InputError, match=message):
        check_rule(Affine, *AFFINE_EXAMPLES)


@pytest.mark.parametrize(
    ("op", "spec", "options", "message"),
    [
        (Affine, "m k", {}, "needs one '->'"),
        (Affine, "m -> m", {"hole": ["m"]}, "hole"),
        (Affine, 3, {}, "must be text"),
        (print, "m -> m", {}, "not a torch operator"),
        ("aten.batch_norm", "m -> m", {}, "traced as other ops"),
    ],
)
def test_a_bad_registration_is_refused(op, spec, options, message):
    with pytest.raises(InputError, match=message):
        register_rule(op, spec, **options)


def test_the_documented_examples_run():
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"__name__": "page"})
    assert "function.ScaledTanh" in FROM_USERS
