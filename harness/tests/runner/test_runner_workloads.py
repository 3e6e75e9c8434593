from unittest.mock import MagicMock, Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ampsuite.case import Run
from ampsuite.compat.cuda import kernel_switches
from ampsuite.compat.state import switches_restored
from ampsuite.runner.workloads import Trainer, Unmeasurable, workloads

FORMS = """
    def greedy(run):
        if run.batch_size > FITS:
            torch.empty(2**50)
        yield from trains(run)
    def skips_every_fifth(run):
        model, batches = regression(run)
        batches = ([x, y * torch.nan if n % 5 == 4 else y] for n, (x, y) in enumerate(batches))
        yield from train(run, model, batches, sgd(model), run.scaler())
    CASE = case(Control("s", trains), workloads=[Workload(FORM, tiny=("toy", 32), full=("", 1))])
"""


def workload(project, form, fits=0):
    path = project.add("one", FORMS.replace("FITS", str(fits)).replace("FORM", form))
    return workloads([path])["one"]


def test_the_batch_is_halved_until_it_fits(project):
    with workload(project, "greedy", fits=10).start("cpu", "fp16") as trainer:
        assert trainer.batch == 8


def test_a_model_that_never_fits_gives_no_figure(project):
    never = workload(project, "greedy").start("cpu", "fp32")
    with pytest.raises(Unmeasurable, match="does not fit"), never:
        pass


def test_each_skipped_step_is_counted_once(project):
    with workload(project, "skips_every_fifth").start("cpu", "fp16") as trainer:
        trainer.advance(10)
        assert (trainer.skipped(), trainer.skipped()) == (2, 0)


def test_a_stream_of_steps_reads_nothing_back_and_waits_for_the_gpu_once(monkeypatch):
    weight = torch.ones(1000, device="meta")  # reading one back raises
    monkeypatch.setattr("torch.cuda.synchronize", waited := Mock())
    Trainer(Run("cuda", tracked=[weight]), iter([weight] * 20), "").advance(20)
    assert waited.call_count == 1


# Each model's parameters in millions, as published or as its name implies, and its longest input.
FULL_SIZES = {
    "spectrogram-vit": (85, (128, 197, 768)),
    "resume-from-checkpoint": (24, (256, 3, 224, 224)),
    "k80-wav2vec2": (94, (64, 199, 768)),
    "fused-adam/foreach": (85, (128, 128, 768)),
    "meta-learning": (3, (256, 128, 768)),
}
NO_MODULES = MagicMock(parents={"Global"})


def test_no_workload_escapes_the_next_test():
    assert {name.split("/")[0] for name in workloads()} == {n.split("/")[0] for n in FULL_SIZES}


@pytest.mark.parametrize("name", FULL_SIZES)
def test_at_full_size_a_workload_is_what_it_is_called_and_loads_a_gpu(name, monkeypatch):
    spec, shapes = workloads()[name].spec, set()
    run = Run("meta", torch.float32, False, spec.variant, full_size=True, batch_size=spec.full[1])
    monkeypatch.setattr(Run, "weights", lambda run: None)
    monkeypatch.setattr("torch.Tensor.item", lambda tensor: 1.0)  # a meta tensor has no value
    monkeypatch.setattr("torch.Tensor.__bool__", lambda tensor: False)
    monkeypatch.setattr("torch.Tensor.cpu", lambda tensor: tensor)
    monkeypatch.setattr("torch.nn.functional.ctc_loss", lambda scores, *_, **__: scores.sum())
    monkeypatch.setattr("ampsuite.case.run.grad_scaler", lambda _, **o: torch.amp.GradScaler(**o))
    watch = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: shapes.update(tuple(each.shape) for each in inputs[:1])
    )
    with watch, torch.device("meta"):
        steps = spec.form(run)
        with monkeypatch.context() as counting:
            # Its tracking of modules cannot follow a gradient of a gradient.
            counting.setattr(
                "torch.utils.flop_counter.ModuleTracker", MagicMock(return_value=NO_MODULES)
            )
            with FlopCounterMode(display=False) as counted:
                next(steps)
    millions, shape = FULL_SIZES[name]
    assert round(sum(each.numel() for each in run.tracked_tensors()) / 1e6) == millions
    assert shape in shapes
    assert counted.get_total_flops() > 5e12  # about 10 ms of an H100's tensor cores


@pytest.mark.parametrize(("capability", "tf32"), [((7, 5), False), ((8, 0), True)])
def test_tf32_is_recorded_where_the_gpu_has_it(monkeypatch, capability, tf32):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
    default = kernel_switches()
    assert (default["tf32_convolution"], default["tf32_matmul"]) == (tf32, False)
    with switches_restored():
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        changed = kernel_switches()
    assert (changed["tf32_matmul"], changed["cudnn_benchmark"]) == (tf32, True)
