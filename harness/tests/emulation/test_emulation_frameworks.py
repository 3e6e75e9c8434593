"""Stock scripts of the training frameworks run unchanged, and offline, under `--emulate-cuda`.

The doctor's verdicts on broken ones are in doctor/test_doctor_frameworks.py. `tox -e frameworks`
runs both, with the variable that turns a missing framework from a skip into a failure.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from ampsuite.common.paths import child_environment

TRAINER = """
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
)
AutoModelForCausalLM.from_config(config).save_pretrained("model")
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
for steps, resume, placement in ((4, None, {}), (8, "out/checkpoint-4", {"device_map": "auto"})):
    model = AutoModelForCausalLM.from_pretrained("model", **placement)
    arguments = TrainingArguments("out", fp16=True, max_steps=steps, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
trainer.evaluate(rows)
model.generate(torch.ones(1, 2, dtype=torch.long, device="cuda"), max_new_tokens=2)
"""
LIGHTNING = """
import lightning as L
import torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

loader = torch.utils.data.DataLoader(torch.randn(32, 8), 8, pin_memory=True)
for epochs, resume in ((1, None), (2, "last.ckpt")):
    trainer = L.Trainer(accelerator="gpu", precision="16-mixed", max_epochs=epochs, logger=False)
    trainer.fit(Model(), loader, ckpt_path=resume)
    trainer.save_checkpoint("last.ckpt")
"""
ACCELERATE = """
import torch
from accelerate import Accelerator

accelerator = Accelerator(mixed_precision="fp16")
model = torch.nn.Linear(8, 8)
loader = torch.utils.data.DataLoader(torch.randn(32, 8), 8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for epoch in range(2):
    for batch in loader:
        accelerator.backward(torch.nn.functional.mse_loss(model(batch), batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.load_state("state")
"""


@pytest.mark.parametrize(
    ("package", "script", "checkpoint"),
    [
        ("transformers", TRAINER, "out/checkpoint-8"),
        ("lightning", LIGHTNING, "last.ckpt"),
        ("accelerate", ACCELERATE, "state"),
    ],
    ids=["trainer", "lightning", "accelerate"],
)
def test_it_trains_saves_and_resumes_with_no_finding(tmp_path, package, script, checkpoint):
    if not (os.environ.get("AMPSUITE_TEST_FRAMEWORKS") or importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")

    def ampsuite(*arguments):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty-cache")}
        done = subprocess.run(
            [sys.executable, "-m", "ampsuite", *arguments],
            cwd=tmp_path,
            env=child_environment() | offline,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "train.py").write_text(f"import torch\ntorch.manual_seed(0)\n{script}")
    ampsuite("doctor", "--emulate-cuda", "--json", "diagnosis.json", "train.py")
    diagnosis = json.loads((tmp_path / "diagnosis.json").read_text())
    seen = diagnosis["seen"]
    assert (diagnosis["status"], seen["precisions"]) == ("healthy", ["fp16"])
    assert seen["steps_applied"] + seen["steps_skipped"] == 8
    assert json.loads(ampsuite("inspect", "--json", checkpoint))["scales"] == [seen["lowest_scale"]]
