"""The wording, the frames and the numbers in a text each move its causes."""

import json

import pytest

from ampsuite.diagnose.explain.explanation import as_json, as_text, explain

MIXED = "RuntimeError: expected scalar type Half but found Float"
NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."
SITE = "/env/lib/python3.11/site-packages"

WORDINGS = {
    "dtype-mismatch": [
        MIXED,
        "expected m1 and m2 to have the same dtype, but got: float != c10::BFloat16",
        "mat1 and mat2 must have the same dtype",
        "mat1 and mat2 must have the same dtype, but got Double and Half",
        "mat1 and mat2 must have the same dtype, but got Half and BFloat16",
        "Input type (CUDABFloat16Type) and weight type (torch.cuda.FloatTensor) should be the same",
        "Input type (float) and bias type (struct c10::Half) should be the same",
        "index_add_(): self (Half) and source (Float) must have the same scalar type",
        "masked_scatter: expected self and source to have same dtypes but gotHalf and Float",
        "scatter(): Expected self.dtype to be equal to src.dtype",
        "expected dtype float for `end` but got dtype c10::BFloat16",
        "RNN input dtype (torch.float16) does not match weight dtype (torch.float32).",
        "Found dtype Float but expected BFloat16",
        "Expected attn_mask dtype to be bool or float or to match query dtype, but got c10::Half",
        "query and key must have the same dtype",
        "FlashAttention only support fp16 and bf16 data type",
        "AssertionError: Both operands must be same dtype. Got bf16 and fp32",
        "ValueError: my kernel wants a torch.float32 table for torch.bfloat16 keys",
    ],
    "no-16-bit-kernel": [
        "\"addmm_impl_cpu_\" not implemented for 'Half'",
        "\"deform_attn_forward_cuda\" not implemented for 'BFloat16'",
        "linalg.svd: Low precision dtypes not supported. Got Half",
        "TypeError: Got unsupported ScalarType BFloat16",
        "TypeError: array type float16 is unsupported in linalg",
        "Unsupported dtype BFloat16",
        "quantile() input tensor must be either float or double dtype",
        "TypeError: my library cannot digest torch.bfloat16",
    ],
    "torch-too-old": [
        "AttributeError: module 'torch' has no attribute 'autocast'",
        "ImportError: cannot import name 'GradScaler' from 'torch.amp' (/x/__init__.py)",
        "User specified an unsupported autocast device_type 'mps'",
    ],
    "outdated-api": [
        "autocast.__init__() missing 1 required positional argument: 'device_type'",
        "User specified an unsupported autocast device_type 'cuda:1'",
        "ImportError: cannot import name 'amp' from 'apex'",
    ],
    "sharded-dtypes-differ": [
        "ValueError: Must flatten tensors with uniform dtype but got torch.float16 and "
        "torch.float32",
        "FSDP expects uniform original parameter dtype but got {torch.bfloat16, torch.float32}",
    ],
    "precision-settings-conflict": ["bfloat16 and fp16 modes cannot be simultaneously enabled"],
    "no-native-precision": [
        "query: (torch.bfloat16)\n`cutlassF` is not supported because:\n"
        "bf16 is only supported on A100+ GPUs"
    ],
    "gpu-unsupported": ["Found GPU0 Tesla V100 which is of compute capability (CC) 7.0."],
    "not-compute-bound": ["With autocast an epoch is 20% slower", "no speedup from bf16"],
    "cast-copies": ["mixed precision takes more GPU memory than before"],
    "precision-loss": ["my mAP is much worse in bfloat16", "final_norm.weight min 1.0 max 1.0"],
    "compiled-backward-autocast": ["eager: tensor([8192.])\ncompiled: tensor([inf])"],
}

NAN_LOGS = {
    "step 700 loss 3.1\nstep 701 loss nan": "forward-overflow",
    "step 0 loss nan\nstep 1 loss nan": "nonfinite-weights",
    "step 0 loss 2.31\nstep 1 loss nan": "fp16-params",
    "precision: bf16-mixed\nstep 700 loss nan": "nonfinite-input",
    "step 70 loss 1.9 grad_norm nan": "nonfinite-gradient",
    "{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.4}": "forward-overflow",
    "epoch 7 train_loss 0.41 val_loss nan": "norm-stats-poisoned",
    "loss nan\nbn1.running_mean tensor([0.1000, nan, 0.3000])": "norm-stats-poisoned",
    "ctc_loss: inf": "infeasible-target",
    "scores.masked_fill(pad, -1e9)\nloss nan": "mask-overflow",
    "Detected call of `lr_scheduler.step()` before it\nloss nan": "forward-overflow",
    "loss nan, even in fp32": "nonfinite-input",
    "ValueError: the reward is nan": "forward-overflow",
}


CALLS = {
    "out, _ = self.lstm(x)\nRuntimeError: cuDNN error: CUDNN_STATUS_BAD_PARAM": "dtype-mismatch",
    f"    ext_module.roi_pool(features, rois, output)\n{MIXED}": "custom-function-dtype",
}


def traceback(error, *frames):
    shown = (
        f'  File "{file}", line 7, in {function}\n    {code}\n' for file, function, code in frames
    )
    return f"Traceback (most recent call last):\n{''.join(shown)}{error}\n"


def causes(text):
    return [lead.cause.id for lead in explain(text).candidates]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, cause) for cause, texts in WORDINGS.items() for text in texts),
        *NAN_LOGS.items(),
        *CALLS.items(),
    ],
)
def test_the_evidence_leads_to_its_cause(text, cause):
    assert causes(text)[0] == cause


@pytest.mark.parametrize("error", [MIXED, NO_CHECKS, "loss nan"])
@pytest.mark.parametrize(
    "path",
    ["/home/me/lora/resume/train.py", "gan/ctc/train_lora.py", r"C:\runs\lora\t5\train.py"],
)
def test_a_path_is_no_evidence(path, error):
    assert causes(traceback(error, (path, "main", "run()"))) == causes(error)
    assert causes(f"Saving to /data/lora/resume/ctc\n{error}") == causes(error)


def test_an_error_in_bf16_is_not_put_down_to_fp16_parameters():
    text = "LoRA, model.half()\nmat1 and mat2 must have the same dtype, but got BFloat16 and Float"
    assert "fp16-params" not in causes(text)


APPLY = (f"{SITE}/torch/autograd/function.py", "apply", "return user_fn(self, *args)")
CALL = (f"{SITE}/torch/nn/modules/module.py", "_call_impl", "return forward_call(*args, **kwargs)")
LINEAR = (f"{SITE}/torch/nn/modules/linear.py", "forward", "return F.linear(input, self.weight)")


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([APPLY, ("ops.py", "backward", "return grad @ weight.T")], "custom-function-dtype"),
        (
            [
                APPLY,
                (f"{SITE}/torch/utils/checkpoint.py", "backward", "ctx.run_function(*inputs)"),
                *(CALL, ("net.py", "forward", "return self.proj(x)"), CALL, LINEAR),
            ],
            "dtype-mismatch",
        ),
        (
            [APPLY, (f"{SITE}/torch/_functorch/wrappers.py", "backward", "out = impl()")],
            "compiled-backward-autocast",
        ),
        ([CALL, (f"{SITE}/torch/nn/modules/adaptive.py", "forward", "out.copy()")], "torch-bug"),
        (
            [APPLY, ("ops.py", "backward", "y = ctx.block(x)"), *[CALL] * 4, LINEAR],
            "custom-function-dtype",
        ),
        (
            [
                (f"{SITE}/accelerate/accelerator.py", "backward", "loss.backward()"),
                (f"{SITE}/torch/_tensor.py", "backward", "torch.autograd.backward("),
            ],
            "dtype-mismatch",
        ),
        ([("ops.py", "backward", "return grad.mm(weight)")], "custom-function-dtype"),
    ],
    ids=["function", "checkpoint", "compiled", "torch", "deep-in-backward", "a-wrapper", "cut"],
)
def test_the_frames_say_whose_mismatch_it_is(frames, cause):
    assert causes(traceback(MIXED, *frames))[0] == cause


def test_a_vague_sign_gives_way_to_an_error_that_is_known():
    (sighting,) = explain("ValueError: Attempting to unscale FP16 gradients.").sightings
    assert not sighting.symptom.vague


@pytest.mark.parametrize(
    ("text", "scenario", "advice"),
    [
        (NO_CHECKS, "optimizer-params-replaced:copied-model", "Build the optimizer"),
        (
            "RuntimeWarning: invalid value encountered in cast",
            "inference-overflow:black-image",
            "turn autocast off",
        ),
        ("loss nan", "forward-overflow:attention-scores", "turn autocast off"),
        (
            "norm.weight min 1.0 max 1.0",
            "pure-bf16-training:norm-weights",
            "Keep the trained parameters in fp32",
        ),
        ("Got unsupported ScalarType BFloat16", "no-16-bit-kernel:numpy", ".numpy()"),
    ],
)
def test_the_scenario_and_the_advice_fit_what_was_seen(text, scenario, advice):
    lead = explain(text).candidates[0]
    assert lead.scenario == scenario
    assert advice in lead.cause.fix


def printed(text):
    return " ".join(as_text(explain(text)).split())


@pytest.mark.parametrize("text", ["AMP is slower", "AMP needs more memory", "bf16 is worse"])
def test_a_complaint_points_to_the_audit(text):
    assert "ampsuite audit" in printed(text)


def test_the_release_that_has_the_kernel_or_the_api_is_named():
    assert "takes fp16 from torch 2.1.2" in printed("\"erf_vml_cpu\" not implemented for 'Half'")
    assert "came with torch 2.3" in printed("module 'torch.amp' has no attribute 'GradScaler'")


def test_a_bug_of_torchs_is_named_even_where_its_message_is_no_symptom():
    text = "AttributeError: 'MineBackward' object has no attribute '_fwd_used_autocast'"
    found = json.loads(as_json(explain(text)))
    assert found["causes"][0]["cause"] == "torch-bug"
    assert found["causes"][0]["scenario"] == found["torch_bug"]["id"]
    assert "ampsuite repro custom-fwd-setup-context:backward --fixed" in printed(text)


def test_a_bug_is_not_named_on_a_release_that_has_fixed_it():
    error = "RuntimeError: prelu: Type promoting not supported. Got Half and Float"
    assert explain(f"PyTorch version: 2.0.1\n{error}").bug.fixed_in == "2.1.2"
    assert explain(f"PyTorch version: 2.4.0\n{error}").bug is None


def test_a_bug_that_this_release_has_fixed_ranks_below_the_common_cause():
    error = "RuntimeError: mat1 and mat2 must have the same dtype, but got BFloat16 and Float"
    text = f"    return torch._transformer_encoder_layer_fwd(\n{error}"
    assert causes(f"torch==2.4.1\n{text}")[0] == "torch-bug"
    assert causes(f"torch==2.9.0\n{text}")[0] == "dtype-mismatch"


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: expected scalar type Float but found Half",
        "Current CUDA Device does not support bfloat16. Please switch dtype to float16.",
        "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn",
    ],
)
def test_a_bare_message_puts_every_common_cause_above_a_bug_in_torch(text):
    assert "torch-bug" not in causes(text)[:-1]
    assert causes(text)[0] != "torch-bug"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"in apply\n  File 'rev.py', in backward\n{MIXED}", "custom-function-dtype"),
        (
            "scaler.scale(loss)\nTypeError: full() received an invalid combination of arguments",
            "outdated-api",
        ),
        ("from apex import amp\nImportError: cannot import name 'Session'", "outdated-api"),
        (
            "Precision '16-true' is invalid. Allowed precision values: 16",
            "precision-settings-conflict",
        ),
        ("INTERNAL ASSERT FAILED at engine.cpp:9, please report a bug to PyTorch.", "torch-bug"),
    ],
)
def test_errors_from_around_autocast_lead_with_their_cause(text, cause):
    assert explain(text).candidates[0].cause.id == cause


@pytest.mark.parametrize(
    ("text", "is_overflow"),
    [
        ("tensor([41216., inf, 58880.], device='cuda:0', dtype=torch.float16)", True),
        ("tensor(inf, dtype=torch.float16, grad_fn=<SumBackward0>)", True),
        ("array([[inf, 1.0e+04], " + "[2.5, -3.1e-02],\n" * 90 + "], dtype=float16)", True),
        ("tensor([[0., -inf, -inf],\n        [0., 0., -inf]], dtype=torch.float16)", False),
        ("tensor([1., inf])\ntensor([2.], dtype=torch.float16)", False),
        ("tensor([1., inf], dtype=torch.bfloat16)", False),
        ("Namespace(clip=inf, device='cuda', dtype='float16')", False),
    ],
    ids=["values", "scalar", "numpy", "mask", "another-tensor", "bf16", "settings"],
)
def test_inf_in_a_printed_fp16_tensor_is_an_overflow(text, is_overflow):
    assert causes(text)[:1] == ["forward-overflow"] * is_overflow
    assert not explain(text).is_ambiguous


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("iter 0: loss 4.27, time 9ms, mfu 1%\niter 1: loss nan, time 8ms", "fp16-params"),
        ("Epoch: [0][1/500] Loss 6.9 (6.9)\nEpoch: [0][2/500] Loss nan (nan)", "fp16-params"),
        ("1/90 [00:01, loss=2.3]\r2/90 [00:01, loss=2.3]\r2/90 [00:02, loss=nan]", "fp16-params"),
        ("step,lr,train_loss\n1,0.1,2.3\n2,0.1,nan\n3,0.1,nan", "fp16-params"),
        ("loss: 2.3026\nloss: nan\nloss: nan", "fp16-params"),
        ("bad batch 2 (loss: inf)\nbad batch 3 (loss: inf)", "fp16-params"),
        ("precision: bf16-mixed\nstep=1 loss=2.3\nstep=2 loss=nan", "nonfinite-gradient"),
        ("step=1 lr=0.1 loss=nan\nstep=2 lr=0.1 loss=nan", "nonfinite-weights"),
    ],
)
def test_the_step_at_which_nan_begins_picks_the_cause(text, cause):
    assert causes(text)[0] == cause
    assert not explain(text).is_ambiguous


@pytest.mark.parametrize(
    "text",
    [
        "the loss is NaN",
        "my losses suddenly turn into nan",
        "step 700 loss 3.1\nstep 701 loss nan",
        "iter 0: loss 4.2\niter 100: loss nan\niter 200: loss nan",
        "epoch 1 loss 2.3\nepoch 2 loss nan\nepoch 3 loss nan",
        "precision: bf16-mixed\nDetected call of `lr_scheduler.step()` before it\nloss nan",
        "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.4'}",
    ],
)
def test_a_nan_loss_alone_is_sent_to_the_doctor_with_no_fix(text):
    assert explain(text).is_a_finding and json.loads(as_json(explain(text)))["ambiguous"]
    assert "cannot tell the causes apart" in printed(text) and "ampsuite doctor" in printed(text)
    assert "likeliest" not in printed(text) and "Fix:" not in printed(text)


def log_of_norms(norms, style="{{'loss': '{}', 'grad_norm': '{}'}}"):
    """A falling loss, with "x" for each step that overflows."""
    rows = (
        style.format(round(3 - i / 50, 2), {"x": "nan", ".": 1.5}[n]) for i, n in enumerate(norms)
    )
    return "\n".join(rows)


@pytest.mark.parametrize(
    ("log", "is_a_finding"),
    [
        *((log_of_norms(each), False) for each in ("x...", ".x.", "xxxx....", "......x.....x")),
        *((log_of_norms(each), True) for each in ("xxxx", "." * 20 + "xxx", ".x.x.x.x.")),
        ("loss,grad_norm\n" + log_of_norms("x..x....", "{},{}"), False),
        (log_of_norms("x...").replace("\n", " "), False),
        ("loss 2.9\ngrad_norm: inf, skipped\nloss 2.5\nloss 2.1", False),
        (log_of_norms("x...") + "\nFunction 'SqrtBackward0' returned nan values in its 0th", True),
        (log_of_norms("x...") + "\nloss: nan", True),
        ([log_of_norms("x...") + "\n", log_of_norms("xxxxxx")], True),
    ],
)
def test_a_gradient_norm_that_overflows_now_and_then_is_healthy(log, is_a_finding):
    explanation = explain(log)
    assert explanation.is_a_finding == is_a_finding
    assert ("now and then" in as_text(explanation).partition("\n")[0]) != is_a_finding
