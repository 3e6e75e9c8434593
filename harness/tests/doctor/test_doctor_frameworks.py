"""Under Accelerate, Lightning, Fabric and the Trainer, the advice is in that framework's terms."""

import importlib
import os

import pytest

ADVICE = "frameworks"
MODULES = {"fabric": "lightning", "trainer": "transformers.trainer"}


@pytest.mark.filterwarnings("ignore")
def test_following_the_advice(entry, follow_advice):
    broken, fixed = entry
    framework = fixed.name.partition("-")[0]
    is_required = os.environ.get("AMPSUITE_TEST_FRAMEWORKS")
    load = importlib.import_module if is_required else pytest.importorskip
    load(MODULES.get(framework, framework))  # once, for every fork
    printed = follow_advice(broken, fixed)
    assert "scaler." not in printed and "GradScaler" not in printed
