"""What a comparison with the unsharded model starts from, and what `verify` says of it."""

import pytest
from harness import built
from pool import on_ranks
from training import own_plan, source_of

from shardplan.cli.verify import _print_report
from shardplan.jobs.verify import verify


def test_no_compared_weight_is_one_constant():
    source = source_of(own_plan("Plain"))
    assert source.build_random(0).norm.bias.std() == 0
    assert all(weight.std() > 0 for weight in built(source).norm.parameters())


def _report(plan):
    return verify(plan, source_of(plan))


@pytest.mark.parametrize("named", [{}, {"loss": "training_models.py:squared_error"}])
def test_verify_says_when_the_loss_was_a_surrogate(named, capsys):
    report = on_ranks(2, _report, own_plan("Lossless", **named))[0]
    assert report["passed"] and report["surrogate_loss"] == (not named)
    _print_report(report)
    assert ("under the surrogate loss" in " ".join(capsys.readouterr().out.split())) == (not named)
