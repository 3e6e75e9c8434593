"""`inspect` reads a checkpoint, the doctor watches the run that resumes from it, and they agree."""

import pytest
import torch
from torch import nn

from ampsuite.compat.api import at_least
from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint
from ampsuite.diagnose.doctor.session import Session

pytestmark = pytest.mark.skipif(not at_least("2.4"), reason="needs the CPU's scaler and fp16")


def train(path, amp=None, weights=torch.float32, lr=1e-3, gain=1, norm=True, sgd=False, keep=False):
    """Resumes from `path` if it exists, and saves to it. `keep` saves the scaler too."""
    torch.manual_seed(0)
    layers = [nn.Linear(16, 32), nn.LayerNorm(32) if norm else nn.ReLU(), nn.Linear(32, 4)]
    model = nn.Sequential(*layers).to(weights)
    kind, options = (torch.optim.SGD, {"momentum": 0.9}) if sgd else (torch.optim.AdamW, {})
    optimizer = kind(model.parameters(), lr, **options)
    scaler = torch.amp.GradScaler("cpu", enabled=amp == torch.float16)
    parts = {"model": model, "optimizer": optimizer} | ({"scaler": scaler} if keep else {})
    if path.exists():
        for name, state in torch.load(path, weights_only=True).items():
            if name in parts:
                parts[name].load_state_dict(state)
    for inputs in torch.randn(52, 32, 16).to(weights):
        with torch.autocast("cpu", amp, enabled=bool(amp)):
            logits = model(inputs)
        loss = gain * nn.functional.cross_entropy(logits.float(), inputs[:, :4].argmax(1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    config = {"dtype": str(amp or weights).removeprefix("torch.")}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"config": config}, path)


BF16, FP16 = torch.bfloat16, torch.float16
SETUPS = {
    "fp16, scaler not saved": ({"amp": FP16}, []),
    "fp16, scaler not saved, large gradients": ({"amp": FP16, "gain": 50}, ["scaler-state-lost"]),
    "fp16, scaler saved, large gradients": ({"amp": FP16, "gain": 50, "keep": True}, []),
    "bf16 autocast": ({"amp": BF16, "lr": 2e-5}, []),
    "pure bf16, small rate": (
        {"weights": BF16, "lr": 2e-5, "norm": False},
        ["precision-loss"],
    ),
    "pure bf16, only the norm stalls": ({"weights": BF16}, ["precision-loss"]),
    "pure bf16, no norm": ({"weights": BF16, "norm": False}, []),
    "pure bf16, large rate": ({"weights": BF16, "lr": 2e-2}, []),
    "pure bf16, SGD": ({"weights": BF16, "sgd": True}, ["precision-loss"]),
    "pure fp16, SGD": ({"weights": FP16, "sgd": True, "lr": 1e-5}, ["fp16-params"]),
}


@pytest.mark.parametrize(("setup", "causes"), SETUPS.values(), ids=SETUPS)
def test_they_name_the_same_causes(tmp_path, setup, causes):
    path = tmp_path / "checkpoint.pt"
    train(path, **setup)
    inspection = inspect_checkpoint(path)
    session = Session()
    session.start(midway=False)
    try:
        train(path, **setup)
    finally:
        diagnosis = session.stop(None)
    assert [each.cause for each in inspection.findings] == causes
    assert [each.cause for each in diagnosis.findings if not each.consequence_of][:1] == causes
