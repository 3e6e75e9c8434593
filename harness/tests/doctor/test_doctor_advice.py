"""Following the printed advice makes a broken script train. advice/README.md has the format."""

import pytest

from ampsuite.causes import CAUSES

ADVICE = "plain"


@pytest.mark.filterwarnings("ignore")
def test_following_the_advice(entry, follow_advice):
    follow_advice(*entry)


def test_every_cause_that_the_doctor_can_report_has_an_entry(entries):
    # Speed and memory are the audit's to judge.
    reported = {cause.id for cause in CAUSES.values() if cause.family != "cost"}
    assert {broken.cause for broken, _ in entries} == reported
