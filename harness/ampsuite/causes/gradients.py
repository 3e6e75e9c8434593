"""Causes that leave the optimizer without a gradient."""

from ampsuite.causes import shared
from ampsuite.causes.model import Cause, Clue, Harm

CAUSES = (
    Cause(
        id="optimizer-params-replaced",
        family="gradients",
        summary=(
            "The optimizer still points at parameters that the model has since swapped for new "
            "ones."
        ),
        fix=(
            "Build the optimizer after the model's last rebuild or copy, and load weights in "
            "place (without `assign=True`)."
        ),
        tell_apart=(
            "After backward the model's parameters have a `.grad` and the optimizer's do not: "
            "`{id(p) for p in model.parameters()}` lacks some of those in "
            "`optimizer.param_groups`."
        ),
        symptoms={shared.NO_CHECKS_AT_STEP: 1, shared.NO_LEARNING: 2},
        clues=(shared.RESUMING,),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="params-frozen",
        family="gradients",
        summary="Every parameter in the optimizer has `requires_grad=False`.",
        fix=(
            "Unfreeze what should train, or do not step this optimizer while its parameters are "
            "frozen."
        ),
        tell_apart=(
            "`any(p.requires_grad for g in optimizer.param_groups for p in g['params'])` is false."
        ),
        symptoms={shared.NO_CHECKS_AT_STEP: 3, shared.NO_GRAPH: 2, shared.UNUSED_PARAMETERS: 3},
        clues=(
            shared.ADAPTERS,
            Clue(
                "that nothing is trainable",
                ("trainable params: 0", "0 Trainable params", "trainable parameters: 0"),
            ),
        ),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="graph-detached",
        family="gradients",
        summary="No autograd path leads from the loss to the optimizer's parameters.",
        fix=(
            "Remove the cut: a `no_grad` block, `detach()`, a trip through NumPy, a new tensor "
            "made from a value, or an in-place inner update."
        ),
        tell_apart=(
            "The parameters are the model's and require grad, yet `torch.autograd.grad(loss, "
            "params, allow_unused=True)` gives only `None`, or `loss.grad_fn` is `None`."
        ),
        symptoms={shared.NO_CHECKS_AT_STEP: 2, shared.NO_GRAPH: 1, shared.UNUSED_PARAMETERS: 1},
        clues=(
            Clue(
                "an inner loop or a hand-made gradient",
                (
                    "create_graph=True",
                    "autograd.grad",
                    "inner_step",
                    "inner loop",
                    "MAML",
                    "meta-learning",
                ),
                cases=("meta-learning",),
            ),
            shared.GRAPH_CUT,
        ),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="step-without-backward",
        family="gradients",
        summary="The optimizer is stepped in an iteration in which no backward pass ran for it.",
        fix=(
            "Put `scaler.step(optimizer)` under the same condition as the backward pass that "
            "feeds it."
        ),
        tell_apart=(
            "It fails on some iterations only, or for one of several optimizers, and on those "
            "`backward()` was skipped."
        ),
        symptoms={shared.NO_CHECKS_AT_STEP: 4, shared.NO_SCALE_AT_STEP: 2},
        clues=(shared.SEVERAL_OPTIMIZERS, shared.SKIPPED_BATCH),
        harm=Harm.NO_GRADIENT,
    ),
    Cause(
        id="grads-cleared-before-step",
        family="gradients",
        summary="`zero_grad()` runs between backward and the step, and throws the gradients away.",
        fix="Call `zero_grad()` before the forward pass or after `scaler.update()`.",
        tell_apart=(
            "The optimizer's parameters have a `.grad` right after backward, and `None` or zeros "
            "just before `scaler.step`."
        ),
        symptoms={shared.NO_CHECKS_AT_STEP: 5},
        harm=Harm.NO_GRADIENT,
    ),
)
