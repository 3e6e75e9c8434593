"""wav2vec2 on a K80: "Minimum loss scale reached (0.0001)", then NaN in fp32 too

The poster blamed the K80's lack of fp16. That makes fp16 slow, not wrong, and it cannot explain
NaN in fp32. The thread stops before a cause is found, so each one here is inferred.

The scale falls when gradients are non-finite at every scale. The message is fairseq's, whose scaler
starts at 128, halves on overflow and gives up at 1e-4. Here alone the error is not torch's: a few
lines of ours apply that rule to torch's real scaler and real overflows. torch's own scaler has no
floor. It reaches 0, and the next finite step divides by it and ruins the weights.

Three things stay NaN in fp32: audio that is not finite, a checkpoint that was already poisoned, and
a transcript too long for its frames. Check the audio, go back to a finite checkpoint, and give CTC
`zero_infinity=True`. bf16 holds samples that overflow fp16, but it has no scaler to skip a step, so
the first audio that is not finite ruins the weights.

As for the GPU, pick the precision from its capability, and ask whether the wheel holds kernels for
it at all. Those two scenarios need no more than a toy model. They are real on a K80, and emulated
from its profile anywhere else.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from ampsuite.case import CORRECT, Case, Raises, Run, Scenario, Steps, Workload, needs, symptoms
from ampsuite.case.model import save_and_load
from ampsuite.compat.cuda import startup_complaint
from ampsuite.models.audio import ctc, small_wav2vec2, timed_wav2vec2, utterances
from ampsuite.models.gpus import NOT_NATIVE, is_native, kernels_expected, train_in, train_on
from ampsuite.models.loop import train, train_in_fp32
from ampsuite.models.toy import Batches

STEPS = 10


def setup(run: Run) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = run.track(small_wav2vec2().to(run.device))
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def with_fairseq_floor(run: Run, waves: torch.Tensor, letters: torch.Tensor) -> Steps:
    model, optimizer = setup(run)
    scaler = run.scaler(init_scale=128.0)
    for loss in train(run, model, run.batches(waves, letters), optimizer, scaler, ctc):
        if scaler.get_scale() <= 1e-4:  # fairseq's rule
            raise FloatingPointError("Minimum loss scale reached (0.0001).")
        yield loss


def feeds_integer_audio(run: Run) -> Steps:
    waves, letters = utterances()
    waves = waves * 2**23  # 24-bit samples, as the file holds them
    yield from with_fairseq_floor(run, waves, letters)


def normalises_the_audio(run: Run) -> Steps:
    waves, letters = utterances()
    waves = waves * 2**23  # 24-bit samples, as the file holds them
    waves = waves / waves.abs().max()
    yield from with_fairseq_floor(run, waves, letters)


def damaged_then_sound(run: Run, damaged: int) -> list[list[torch.Tensor]]:
    """The first batches hold a NaN, and the rest are sound."""
    sound = list(run.batches(*utterances()))
    waves, letters = sound[0]
    return [[waves.index_fill(1, letters[0, :1], torch.nan), letters]] * damaged + sound


def lets_the_scale_reach_zero(run: Run) -> Steps:
    model, optimizer = setup(run)
    # With this backoff the scale reaches 0 after 20 skipped steps instead of 157.
    scaler = run.scaler(init_scale=128.0, backoff_factor=2.0**-8)
    batches = damaged_then_sound(run, damaged=24)
    yield from train(run, model, batches, optimizer, scaler, ctc)


def drops_damaged_batches(run: Run) -> Steps:
    model, optimizer = setup(run)
    # With this backoff the scale reaches 0 after 20 skipped steps instead of 157.
    scaler = run.scaler(init_scale=128.0, backoff_factor=2.0**-8)
    batches = damaged_then_sound(run, damaged=24)
    batches = [batch for batch in batches if batch[0].isfinite().all()]
    yield from train(run, model, batches, optimizer, scaler, ctc)


def trusts_the_audio(run: Run) -> Steps:
    model, optimizer = setup(run)
    batches = damaged_then_sound(run, damaged=1)
    yield from train_in_fp32(model, batches, optimizer, ctc)


def checks_the_audio(run: Run) -> Steps:
    model, optimizer = setup(run)
    batches = damaged_then_sound(run, damaged=1)
    batches = [batch for batch in batches if batch[0].isfinite().all()]
    yield from train_in_fp32(model, batches, optimizer, ctc)


def checkpoints() -> list[dict[str, torch.Tensor]]:
    """Two checkpoints, the later one from after the weights went bad."""
    early = save_and_load(small_wav2vec2().state_dict())
    late = copy.deepcopy(early)
    late["aux.weight"][0, 0] = torch.nan
    return [early, late]


def resumes_the_last(run: Run) -> Steps:
    model, optimizer = setup(run)
    saved = checkpoints()
    model.load_state_dict(saved[-1])
    yield from train_in_fp32(run.track(model), run.batches(*utterances()), optimizer, ctc)


def resumes_the_last_finite(run: Run) -> Steps:
    model, optimizer = setup(run)
    saved = checkpoints()
    saved = [each for each in saved if all(w.isfinite().all() for w in each.values())]
    model.load_state_dict(saved[-1])
    yield from train_in_fp32(run.track(model), run.batches(*utterances()), optimizer, ctc)


def one_transcript_too_long(run: Run) -> Batches:
    """Eight letters for six frames."""
    waves, letters = utterances()
    padded = nn.functional.pad(letters, (0, 6))
    padded[0] = letters[0].repeat(4)
    return run.batches(waves, padded)


def keeps_infinite_losses(run: Run) -> Steps:
    model, optimizer = setup(run)
    criterion = partial(ctc, zero_infinity=False)
    yield from train_in_fp32(model, one_transcript_too_long(run), optimizer, criterion)


def zeroes_infinite_losses(run: Run) -> Steps:
    model, optimizer = setup(run)
    criterion = partial(ctc, zero_infinity=True)
    yield from train_in_fp32(model, one_transcript_too_long(run), optimizer, criterion)


def always_fp16(run: Run) -> Steps:
    with run.asking_about_gpu():
        precision = "fp16"
        run.note(precision=precision, native_on_this_gpu=is_native(precision))
    yield from train_in(run, precision)


def precision_by_capability(run: Run) -> Steps:
    with run.asking_about_gpu():
        precision = "fp16" if torch.cuda.get_device_capability() >= (5, 3) else "fp32"
        run.note(precision=precision, native_on_this_gpu=is_native(precision))
    yield from train_in(run, precision)


def takes_any_gpu(run: Run) -> Steps:
    with run.asking_about_gpu():
        use_gpu = torch.cuda.is_available()
        run.note(warning_at_start_up=(use_gpu and startup_complaint()) or "none")
    yield from train_on(run, run.device if use_gpu else "cpu")


def asks_the_wheel(run: Run) -> Steps:
    with run.asking_about_gpu():
        use_gpu = torch.cuda.is_available() and "sm_37" in torch.cuda.get_arch_list()
        run.note(warning_at_start_up=(use_gpu and startup_complaint()) or "none")
    yield from train_on(run, run.device if use_gpu else "cpu")


def timed(run: Run) -> Steps:
    model, batches = timed_wav2vec2(run)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    scaler = run.scaler()
    yield from train(run, run.track(model), batches, optimizer, scaler, ctc)


def guess(name: str, broken: Any, fixed: Any, **options: Any) -> Scenario:
    return Scenario(name, broken, fixed, **{"inferred": True, "steps": STEPS, **options})


CASE = Case(
    guess(
        "minimum-loss-scale",
        feeds_integer_audio,
        normalises_the_audio,
        doc="Samples beyond 65504 overflow fp16 at any scale. The floor is fairseq's rule.",
        cause="forward-overflow",
        fix="Normalise the audio to between -1 and 1, so that the samples fit fp16.",
        expect=Raises(FloatingPointError, "Minimum loss scale", "with_fairseq_floor", by_case=True),
        needs=[needs.fp16],
        without_fp16=CORRECT,
        precisions=["fp16", "bf16", "fp32"],
        steps=22,
    ),
    guess(
        "no-floor",
        lets_the_scale_reach_zero,
        drops_damaged_batches,
        doc="torch's scaler reaches 0, and the first sound batch ruins the weights.",
        cause="nonfinite-input",
        fix="Drop batches whose audio is not finite.",
        expect=symptoms.RUINED_AT_SCALE_ZERO,
        without_fp16=symptoms.WEIGHTS_RUINED,
        precisions=["fp16", "bf16"],
        needs=[needs.real_scaler],
    ),
    guess(
        "fp32-damaged-audio",
        trusts_the_audio,
        checks_the_audio,
        cause="nonfinite-input",
        fix="Drop batches whose audio is not finite.",
        expect=symptoms.WEIGHTS_RUINED,
        precisions=["fp32"],
    ),
    guess(
        "fp32-poisoned-checkpoint",
        resumes_the_last,
        resumes_the_last_finite,
        cause="nonfinite-weights",
        fix="Resume from the last checkpoint whose weights are all finite.",
        expect=symptoms.NAN_LOSS,
        precisions=["fp32"],
    ),
    guess(
        "fp32-long-transcript",
        keeps_infinite_losses,
        zeroes_infinite_losses,
        cause="infeasible-target",
        fix="Pass `zero_infinity=True` to the CTC loss.",
        expect=symptoms.WEIGHTS_RUINED,
        precisions=["fp32"],
    ),
    guess(
        "precision-for-the-card",
        always_fp16,
        precision_by_capability,
        cause="no-native-precision",
        fix="Use fp16 only on a GPU of capability 5.3 or later, and fp32 on a K80.",
        expect=NOT_NATIVE,
        card="k80",
        precisions=["fp16"],
    ),
    guess(
        "kernels-for-the-card",
        takes_any_gpu,
        asks_the_wheel,
        cause="gpu-unsupported",
        fix="Use the K80 only if `torch.cuda.get_arch_list()` has `sm_37`, and the CPU otherwise.",
        expect=kernels_expected,
        needs=[needs.cuda_build],
        card="k80",
        precisions=["fp32"],
    ),
    sources=['PyTorch Forums, "NaN loss and loss scale below 0.0001"'],
    needs=[needs.torchaudio],
    workloads=[
        Workload(timed, tiny=("one-layer wav2vec2, width 192", 4), full=("wav2vec2-base", 64))
    ],
)
