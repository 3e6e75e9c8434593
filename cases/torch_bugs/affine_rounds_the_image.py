"""torchvision's v2 `affine` rounds a float image to whole numbers under autocast

The sampling grid comes from a matmul, so autocast makes it 16-bit. torchvision takes an image whose
dtype differs from the grid's for an integer one, and rounds the result. An image between 0 and 1
becomes black and white, with no error. Augment with autocast off.
"""

import torch

from ampsuite.case import Case, Run, Scenario, Steps, needs, symptoms
from ampsuite.models.toy import trains_plainly


def fit(run: Run, augment_under_autocast: bool) -> Steps:
    from torchvision.transforms.v2.functional import affine

    yield from trains_plainly(run)
    image = torch.rand(1, 16, 16, device=run.device)
    with run.autocast(enabled=augment_under_autocast):
        turned = affine(image, angle=90.0, translate=[0, 0], scale=1.0, shear=[0.0])
    run.note(shades_of_grey=len(turned.unique()))


def augments_under_autocast(run: Run) -> Steps:
    yield from fit(run, augment_under_autocast=True)


def augments_in_fp32(run: Run) -> Steps:
    yield from fit(run, augment_under_autocast=False)


CASE = Case(
    Scenario(
        "rotation",
        augments_under_autocast,
        augments_in_fp32,
        cause="torch-bug",
        fix="Run the augmentation with autocast off.",
        expect=symptoms.noted("the image is black and white", "shades_of_grey", lambda n: n <= 2),
        needs=[needs.torchvision, needs.torch_from("2.0", "torchvision's v2 transforms")],
        steps=12,
    ),
    sources=["found here"],
)
