"""FSDP2 does not cast a block's input when a checkpoint recomputes it

`fully_shard` casts the inputs of a block to its policy's `param_dtype`, but skips that during
backward. The recomputation runs on the fp32 input, and no longer matches what was saved. Cast the
input before the checkpoint.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import start_group_of_one, train
from ampsuite.models.toy import regression, sgd


def fit(run: Run, input_dtype: torch.dtype) -> Steps:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    start_group_of_one(run.device)
    model, batches = regression(run)
    frozen = nn.Sequential(nn.Tanh(), nn.Linear(32, 32)).requires_grad_(False).to(run.device)
    policy = MixedPrecisionPolicy(param_dtype=run.dtype)
    fully_shard(frozen, mesh=init_device_mesh(run.device, (1,)), mp_policy=policy)

    def forward(x: torch.Tensor) -> torch.Tensor:
        hidden = model[0](x).to(input_dtype)
        return model[2](hidden + checkpoint(frozen, hidden, use_reentrant=False))

    scaler = run.scaler()
    yield from train(run, forward, batches, sgd(model), scaler)


def leaves_it_to_fsdp(run: Run) -> Steps:
    yield from fit(run, input_dtype=torch.float32)


def casts_the_input(run: Run) -> Steps:
    yield from fit(run, input_dtype=run.dtype)


CASE = Case(
    Scenario(
        "fp32-input",
        leaves_it_to_fsdp,
        casts_the_input,
        cause="torch-bug",
        fix="Cast the block's input to the policy's `param_dtype` before the checkpoint.",
        expect={
            "2.6": Raises(RuntimeError, "different metadata", "check_recomputed_tensors_match"),
            "2.13": CORRECT,
        },
        needs=[
            needs.torch_from("2.6", "`fully_shard`"),
            needs.torch_from("2.7", "`fully_shard`", only_on="cpu"),
        ],
        steps=12,
    ),
    sources=[
        "https://github.com/pytorch/pytorch/issues/148831",
        "https://github.com/pytorch/pytorch/issues/159359",
        "https://github.com/pytorch/pytorch/pull/182580",
    ],
)
