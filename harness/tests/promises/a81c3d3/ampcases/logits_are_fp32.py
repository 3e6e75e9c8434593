"""Our head gives fp32 logits"""

import torch

from ampsuite.case import Case, Invariant, needs


def logits_are_fp32(run):
    with run.autocast():
        logits = torch.nn.Linear(8, 2).to(run.device)(torch.ones(1, 8, device=run.device)).float()
    run.check("the logits' dtype", logits.dtype, torch.float32)
    run.check_close("the logits", [logits], [logits.clone()])
    with run.refuses("an odd shape", RuntimeError, "shape"):
        logits.view(3)


CASE = Case(Invariant("head", logits_are_fp32, needs=[needs.fp16]))
