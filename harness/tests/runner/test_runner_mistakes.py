"""A mistake in a team's case says what to change, and is neither a pass nor torch's fault."""

import pytest
import torch

from ampsuite.case import Raises
from ampsuite.case.trace import Failure
from ampsuite.runner.execute import execute
from ampsuite.runner.loading import load, trials

MODEL = """
    def batch():
        x = torch.randn(32, 8)
        return x, x[:, :1].sin()
    def loss(model, batch):
        return (model(batch[0]).float() - batch[1]).square().mean()
    def model():
        return torch.nn.Sequential(torch.nn.Linear({width}, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    CASE = model_case(model, batch, loss, optimizer=lambda p: torch.optim.SGD(p, lr={lr}), tolerance={tolerance})
"""  # noqa: E501


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"lr": 1e-6}, "Raise the learning rate"),
        ({"lr": 5}, "Lower the learning rate"),
        ({"tolerance": 1e-7}, "raise `tolerance`"),
        ({"width": 7}, "fp32 reference fails too"),
    ],
)
def test_a_mistuned_case_is_an_error(project, settings, advice):
    path = project.add(
        "ours", MODEL.format(**{"width": 8, "lr": 0.1, "tolerance": 0.05} | settings)
    )
    result = execute(trials(path)[1], "cpu")
    assert (result.verdict, advice in result.message) == ("error", True), result.message


def test_a_loss_that_only_16_bits_miss_is_still_regressed(project):
    body = """
        def drifts(run):
            model, batches = regression(run)
            yield from train(run, model, batches, sgd(model, 0.001 if run.scaling else 0.05), run.scaler())
        CASE = case(Control("a", drifts))
    """  # noqa: E501
    assert execute(trials(project.add("ours", body))[0], "cpu").verdict == "regressed"


def test_a_known_bug_of_torchs_is_named_with_its_workaround(project):
    body = """
        def adaptive(run):
            head = torch.nn.AdaptiveLogSoftmaxWithLoss(16, 20, [5, 10])
            with run.autocast(torch.bfloat16):
                head(torch.randn(20, 16), torch.arange(20))
        CASE = case(Invariant("a", adaptive))
    """
    result = execute(trials(project.add("ours", body))[0], "cpu")
    assert result.verdict == "regressed", torch.__version__
    assert "Workaround: `ampsuite repro adaptive-softmax-mixes-dtypes" in result.message


@pytest.mark.parametrize(
    "body",
    [
        'CASE = case(Control("lost", trains))\nCASE = case(Control("a", trains))',
        'CASE = case(Control("a", trains))\nOTHER = case(Control("lost", trains))',
        'LOST = Control("lost", trains)\nCASE = case(Control("a", trains))',
    ],
)
def test_a_scenario_that_nothing_would_run_is_refused(project, body):
    with pytest.raises(ValueError, match="'lost' outside its CASE"):
        load(project.add("ours", body))


def test_a_case_may_build_on_another(project):
    body = 'BASE = case(Control("a", trains))\nCASE = case(*BASE.scenarios, Invariant("b", holds))'
    assert len(trials(project.add("ours", body))) == 2


def test_raises_needs_no_function():
    expected = Raises(RuntimeError, "same dtype")
    assert expected.matches(Failure(("RuntimeError",), "must have the same dtype", "forward"))
    assert not expected.matches(Failure(("RuntimeError",), "another", "forward"))
