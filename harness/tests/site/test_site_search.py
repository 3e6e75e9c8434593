"""From an error to its fix, in a browser. Most of these run on the shipped records."""

import json
import re

import pytest

from ampsuite.causes.matcher import CLUES, SYMPTOMS
from ampsuite.diagnose.explain.explanation import explain

NO_CHECKS = "AssertionError: No inf checks were recorded for this optimizer."
PHONE = {"width": 360, "height": 640}


def search(page, text):
    """The ids of the entries, in order."""
    page.evaluate("document.getElementById('found').replaceChildren()")
    page.fill("textarea", text)
    page.wait_for_selector("#found > *")
    return page.locator("#found .cause").evaluate_all("all => all.map(each => each.dataset.id)")


def first_link(page):
    return page.get_attribute("#found h3 a", "href")


def test_a_common_mistake_leads_and_torchs_bugs_follow_with_their_releases(visit, recorded):
    page = visit(recorded)
    for text, cause in {
        "RuntimeError: expected scalar type Float but found Half": "dtype-mismatch",
        "Current CUDA Device does not support bfloat16": "no-native-precision",
        "element 0 of tensors does not require grad": "graph-detached",
        "line 9\nRuntimeError: element 0 of tensors does not require": "graph-detached",
    }.items():
        assert search(page, text)[0] == cause
        assert first_link(page).startswith(f"cases/{cause}.html#scenario-")
        marks = page.locator("#found small:has(.badge)").all_text_contents()
        assert marks and all(re.search(r"Affects torch \d", mark) for mark in marks)
        assert page.locator("#found .cause").first.locator(".badge").count() == 0


def test_a_bug_leads_when_the_text_names_it(visit, recorded):
    page = visit(recorded)
    text = "RuntimeError: Unexpected floating ScalarType in at::autocast::prioritize"
    assert search(page, text)[0] == "cat-other-half-dtype"
    assert "still present" in page.inner_text("#found .cause >> nth=0")


def test_a_nan_loss_gets_no_ranks_but_a_script_for_each_cause(visit, recorded):
    page = visit(recorded)
    causes = search(page, "epoch 3, loss: nan")
    assert page.locator("#found .to-script").count() == len(causes) > 3
    assert "cannot tell the causes apart" in page.inner_text("#found .note")
    assert not page.inner_text("#found h3 >> nth=0").startswith("1.")


def test_a_few_words_find_their_answer(visit, recorded):
    page = visit(recorded)
    search(page, "resume training with mixed precision")
    assert first_link(page) == "cases/resume-from-checkpoint.html#scenario-model-rebuilt"
    assert "update-without-step" in search(page, "No inf checks")[:3]
    assert search(page, "gradient clipping")[0] == "clip-before-unscale"
    for text, gpu, capability in [
        ("RTX 4090", "RTX 4090", "8.9"),
        ("A10G", "A10G", "8.6"),
        ("Found GPU0 Tesla V100-SXM2-16GB", "V100", "7.0"),
    ]:
        assert search(page, text)[0] == gpu
        assert first_link(page) == f"gpus.html#capability-{capability}"
    assert search(page, "<img src=x onerror=alert(1)>") == []
    page.reload()
    assert "Nothing here is a known symptom" in page.inner_text("#found .note")


def test_on_a_phone_a_paste_shows_the_fix_and_tab_reaches_the_script(visit, recorded):
    page = visit(recorded, viewport=PHONE)
    frames = '  File "train.py", line 3, in train\n' * 20
    search(page, f"scaler.load_state_dict(checkpoint['scaler'])  # resume\n{frames}{NO_CHECKS}")
    fix = page.locator("#found dd").first.bounding_box()
    assert 0 < fix["y"] < fix["y"] + fix["height"] < PHONE["height"]
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_url("**/cases/resume-from-checkpoint.html#scenario-model-rebuilt")
    assert 0 < page.locator("h1").bounding_box()["y"] < PHONE["height"] / 2
    for _ in range(8):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.hasAttribute('download')"):
            break
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename.startswith("resume-from-checkpoint-model-rebuilt")
    compile(download.value.path().read_text(encoding="utf-8"), "script", "exec")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("clipping early", ["clip-before-unscale"]),
        ("[rank0]: RuntimeError: a rare text of 768 words", ["cache"]),
        ("UserWarning: The GPU is far too old.", ["k80"]),
        ("RuntimeError: this matrix is not one that can be inverted", ["eager-raises-pinv"]),
    ],
)
def test_messages_that_only_the_records_know_are_found(visit, sample, text, expected):
    assert search(visit(sample), text) == expected


def test_the_search_box_and_explain_give_the_same_answers(visit, sample):
    said = [text for symptom in SYMPTOMS for text in symptom.phrases]
    everything = "\n".join(symptom.phrases[0] for symptom in SYMPTOMS)
    samples = [
        *said,
        *(f"{clue.phrases[0]}\n{everything}" for clue in CLUES),
        *(f"[rank1]: \x1b[31m{text[:12]}\r\n{text[12:]} ██ 😀" for text in said[::5]),
        json.dumps(f"\x1b[0m\n{NO_CHECKS}"),
        'x\n│  12 │  raise RuntimeError("unsafe to autocast")\nbest loss: inf',
        "reducing loss scale to 6.1e-05",
    ]
    page = visit(sample)
    search(page, "x")
    answers = page.evaluate(
        """texts => texts.map(text => {
          const found = explain(bareWords(text, SEARCH.knowledge), SEARCH.knowledge);
          return [found.causes, found.isAmbiguous, knownBug(text, SEARCH.knowledge)?.id ?? null];
        })""",
        samples,
    )
    for text, answer in zip(samples, answers, strict=True):
        expected = explain(text)
        causes = [each.cause.id for each in expected.candidates]
        assert answer == [causes, expected.is_ambiguous, expected.bug and expected.bug.id], text
