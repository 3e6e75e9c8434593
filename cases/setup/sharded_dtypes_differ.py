"""FSDP refuses a model that has both bf16 and fp32 weights

A layer that is added to a model loaded in bf16, such as an adapter or a new head, is fp32. FSDP
gathers the weights of one unit as one buffer, which has one dtype. Cast the whole model before
wrapping it, and leave the 16 bits to the mixed-precision policy.
"""

from typing import Any

import torch
from torch.nn.functional import mse_loss

from ampsuite.case import Case, Raises, Run, Scenario, Steps, needs
from ampsuite.models.loop import start_group_of_one
from ampsuite.models.toy import mlp, regression_data, sgd, trains_plainly


def fit(run: Run, body_dtype: torch.dtype) -> Steps:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    start_group_of_one(run.device)
    model = mlp(run)
    model[0].to(body_dtype)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh(run.device, (1,)), mp_policy=policy)
    shards: list[Any] = [weight.detach() for weight in model.parameters()]
    run.track(*(shard.to_local() for shard in shards))
    optimizer = sgd(model)
    for x, y in run.batches(*regression_data()):
        optimizer.zero_grad()
        loss = mse_loss(model(x).float(), y)
        loss.backward()
        optimizer.step()
        yield loss


def keeps_the_body_in_bf16(run: Run) -> Steps:
    yield from fit(run, body_dtype=torch.bfloat16)


def keeps_all_in_fp32(run: Run) -> Steps:
    yield from fit(run, body_dtype=torch.float32)


CASE = Case(
    Scenario(
        "new-head",
        keeps_the_body_in_bf16,
        keeps_all_in_fp32,
        cause="sharded-dtypes-differ",
        fix="Keep the whole model in fp32 when wrapping it, and let the mixed-precision policy "
        "cast it.",
        expect=Raises(AssertionError, "uniform original parameter dtype", ".*"),
        twin=trains_plainly,
        needs=[
            needs.bf16,
            needs.torch_from("2.6", "`fully_shard`"),
            needs.torch_from("2.7", "`fully_shard`", only_on="cpu"),
        ],
        steps=12,
    ),
)
