import json
import textwrap

import pytest

from ampsuite.causes import CAUSES
from ampsuite.causes.matcher import CLUES, SYMPTOMS, phrase, vocabulary, words
from ampsuite.common.paths import case_files, case_id
from ampsuite.diagnose.explain.explanation import explain

NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."
COLLAPSE = "FloatingPointError: Minimum loss scale reached (0.0001)."

FIRST_CAUSES = {
    NO_CHECKS: "optimizer-params-replaced",
    f"trainable params: 0 || all params: 7\n{NO_CHECKS}": "params-frozen",
    f"with torch.no_grad(): w -= g\n{NO_CHECKS}": "graph-detached",
    f"training the discriminator\n{NO_CHECKS}": "step-without-backward",
    "No inf checks were recorded prior to update.": "update-without-step",
    "unscale_() has already been called on this optimizer since": "double-unscale",
    "bad norm, skipping\nunscale_() has already been called on this": "missing-update",
    "step() has already been called since the last update().": "missing-update",
    "Attempted unscale_ but _scale is None.  This may indicate": "loss-not-scaled",
    "ValueError: Attempting to unscale FP16 gradients.": "fp16-params",
    "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'": (
        "bf16-with-scaler"
    ),
    COLLAPSE: "forward-overflow",
    f"criterion: ctc\n{COLLAPSE}": "nonfinite-input",
    "value cannot be converted to type at::Half without overflow: -1e+09": "mask-overflow",
    "value cannot be converted to type c10::Half without overflow": "mask-overflow",
    "Detected call of `lr_scheduler.step()` before `optimizer.step()`.": (
        "scheduler-on-skipped-step"
    ),
    "The source state dict is empty, possibly because": "empty-scaler-state",
    "binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.": "unsafe-op",
    "Closure use is not currently supported if GradScaler is enabled.": "closure-unsupported",
    "Current CUDA Device does not support bfloat16.": "no-native-precision",
    "CUDA error: no kernel image is available for execution on the device": "gpu-unsupported",
    "Function 'SqrtBackward0' returned nan values in its 0th output.": "nonfinite-gradient",
    '{"step": 7, "train_loss": "nan"}': "forward-overflow",
    "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 7.62939453125e-06": (
        "forward-overflow"
    ),
}


def causes(text):
    return [lead.cause.id for lead in explain(text).candidates]


@pytest.mark.parametrize(("text", "cause"), FIRST_CAUSES.items())
def test_the_likeliest_cause_comes_first(text, cause):
    assert causes(text)[0] == cause


@pytest.mark.parametrize(
    ("text", "case"),
    [
        ("AssertionError: No inf checks were recorded prior to update.", "spectrogram-vit"),
        (f"It fails when I resume.\n{NO_CHECKS}", "resume-from-checkpoint"),
        (f"autograd.grad(loss, fast, create_graph=True)\n{NO_CHECKS}", "meta-learning"),
        ("    assert grad_scale is None and found_inf is None\nAssertionError", "fused-adam"),
        ("AssertionError: Expected grad_scale and found_inf to be None", "fused-adam"),
        (COLLAPSE, "k80-wav2vec2"),
    ],
)
def test_each_threads_error_leads_to_its_case(text, case):
    assert explain(text).cases[0] == case


@pytest.mark.parametrize(
    "text",
    [
        "epoch 3 | loss 0.51 | loss_scale 65536 | INFO resuming with LoRA",
        "train loss INFO: done",
        "An epoch takes twice as long, and the samples are gibberish.",
        "Using 16bit Automatic Mixed Precision (AMP)\n" + "step 1 loss 0.5\n" * 4 + "slower loader",
        "best_val_loss: inf",
        "the loss is not NaN",
        "{'fp16': True, 'min_loss_scale': 0.0001, 'loss_scale': 0}",
        "val_loss improved from inf to 0.3",
        "loss_nan_count=0 skip_nan_loss=True",
        "gradient overflow detected, setting loss scale to: 64.0",
        "mat1 and mat2 must have the same dtype, but got Float and Double",
        "top-1 error 0.21 with fp16, half of the data, in less memory",
        "running_mean: tensor([0.1, 0.2]) INFO: saved",
        "expected scalar type Long but found Int",
        "expected m1 and m2 to have the same dtype, but got: double != float",
        "torch.OutOfMemoryError: CUDA out of memory",
        "    if torch.isnan(loss):\n        continue",
        "    best_loss = float('inf')",
        "bestLoss=inf lossScale=inf loss_threshold=inf loss_scale_window=nan",
        "epoch,loss,auc\n1,0.5,nan\n2,,nan",
        "step  best_loss\n0     inf",
    ],
)
def test_healthy_or_unrelated_text_suggests_nothing(text):
    assert causes(text) == []


@pytest.mark.parametrize(
    "text",
    [
        f"[rank3]: {NO_CHECKS}\r\n",
        "\x1b[0;31mAssertionError\x1b[0m: No \x1b[1minf\x1b[0m checks were recorded for this one",
        "[0;31mAssertionError[0m: [1mNo inf [0mchecks were recorded for this optimizer.",
        json.dumps(["\x1b[0;31mTraceback\x1b[0m\nNo inf checks were\nrecorded for this optimizer"]),
        textwrap.indent(textwrap.fill(NO_CHECKS, 24), "[rank0]: "),
        textwrap.indent(textwrap.fill(NO_CHECKS, 24), "│ "),
        "No inf checks were reco\nrded for this optimizer",
        NO_CHECKS.upper().replace(" ", "\N{NO-BREAK SPACE}"),
        "\0".join(NO_CHECKS),
    ],
)
def test_the_way_a_text_was_copied_does_not_matter(text):
    assert causes(text) == causes(NO_CHECKS) != []


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Epoch 0: 9%|# | 9/99 [00:01, 7.1it/s, v_num=3, train_loss_step=nan.0]", 1),
        ("val/loss_epoch=inf.0", 1),
        ("trainLoss=nan", 1),
        ('{"valLossMean": NaN}', 1),
        ("loss_bbox: tensor(nan)", 1),
        ("│ test_loss_epoch │ nan │", 1),
        ("epoch,train_loss,acc\r\n1,0.5,0.1\r\n2,nan,0.1\r\n", 3),
        ('"step";"Loss"\n"1";"NaN"', 2),
        ("Step\tTraining Loss\tValidation Loss\n500\t0.0\tnan", 2),
        ("| step | loss/train |\n|---|---|\n| 1 | 0.2 |\nSaving.\n| 2 | \x1b[31minf\x1b[0m |", 5),
        ("┃ epoch ┃ loss ┃\n│ 1     │ nan  │", 2),
        ("Epoch  Training Loss  Accuracy\n1 nan 0.5", 2),
        ("   epoch  val_loss\n0      1       NaN", 2),
        ("  Epoch  box_loss  Size\n  1/100       nan   640: 100%|##| 8/8 [00:02, 3.1it/s]", 2),
    ],
)
def test_a_bad_loss_is_found_however_it_is_logged(text, line):
    for cut in (len(text), len(text) // 2, len(text) - 2):
        (sighting,) = explain([text[:cut], text[cut:]]).sightings
        assert (sighting.symptom.title, sighting.line) == ("The loss is NaN or infinite", line)


def test_messages_in_the_source_around_a_notebook_frame_were_not_raised():
    text = (
        "File grad_scaler.py, in step\n"
        '    335     raise RuntimeError("step() has already been called since the last one")\n'
        "    336     raise RuntimeError(\n"
        '    337         "Closure use is not currently supported"\n'
        f"--> 339 assert len(found) > 0\n{NO_CHECKS}"
    )
    assert causes(text) == causes(NO_CHECKS)


def test_an_error_outranks_an_earlier_warning():
    found = causes(f"Detected call of `lr_scheduler.step()` before it\nloss: nan\n{NO_CHECKS}")
    assert found[:5] == causes(NO_CHECKS)
    assert "scheduler-on-skipped-step" in found


def test_a_collapsed_scale_is_listed_after_its_causes():
    assert causes(COLLAPSE)[-1] == "scale-collapse"


def test_a_phrase_is_found_wherever_the_pieces_are_cut():
    text = f"{'step 1 loss 0.5' * 200}\nb\nc\n{NO_CHECKS}\n"
    for cut in range(len(text) - len(NO_CHECKS) - 8, len(text)):
        (sighting,) = explain([text[:cut], text[cut:]]).sightings
        assert sighting.line == 4


def test_a_word_cut_at_the_end_of_a_piece_is_not_a_symptom():
    assert causes(["step 9 loss INF", "O done\n"]) == []


def test_a_healthy_log_needs_only_the_quick_pass():
    known = vocabulary("INFO epoch 1 step 10 train loss=0.52 grad_norm=1.5 loss_scale=512 lr 1e-4")
    said = (text for symptom in SYMPTOMS for text in symptom.phrases)
    assert [text for text in said if phrase(text).possible_in(known)] == []


def test_every_phrase_finds_itself_and_names_real_causes_and_cases():
    for sign in (*SYMPTOMS, *CLUES):
        for text in sign.phrases:
            assert phrase(text).possible_in(vocabulary(text)), text
            assert phrase(text).pattern.search(words(text)), text
    assert {cause for sign in (*SYMPTOMS, *CLUES) for cause in sign.causes} <= set(CAUSES)
    named = {case for sign in (*SYMPTOMS, *CLUES) for case in sign.cases}
    assert named <= set(map(case_id, case_files()))
