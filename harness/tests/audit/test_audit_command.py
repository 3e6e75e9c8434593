import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lxml import html

from ampsuite.cli import main

MODELS = Path(__file__).with_name("audited_models.py")


@pytest.fixture
def audit(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ampsuite", "audit", "--timing-seconds=0", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_the_answer_the_json_and_the_page(audit):
    Path("mine.py").write_text(
        "from audited_models import together\n"
        "def make():\n"
        "    print('loading')\n"
        "    model, loss = together()\n"
        "    model.add_module('<img src=x>', type(model)())\n"
        "    return model, loss\n",
        encoding="utf-8-sig",
    )
    status, said, _ = audit("mine.py:make", "--json", "out/a.json", "--html", "a.html")
    assert status == 1 and "loading" not in said
    assert "fp16: not safe" in said and "bf16: safe as it stands" in said
    found = json.loads(Path("out/a.json").read_text(), parse_constant=pytest.fail)["precisions"]
    assert [(each["safe"], each["keep_in_fp32"]) for each in found.values()] == [
        (False, ["1", "2"]),
        (True, []),
    ]
    page = html.fromstring(Path("a.html").read_bytes())
    assert len(page.xpath("//svg[circle]")) == 4
    assert "<img src=x>" in page.text_content() and not page.xpath("//img | //script")
    assert audit("mine.py:misspelt", "--json", "out/a.json", "--html", "a.html")[0] == 2
    assert not Path("out/a.json").exists() and not Path("a.html").exists()


def test_only_the_precisions_asked_for_decide_the_status(audit):
    assert audit(f"{MODELS}:together", "--precision", "bf16")[0] == 0


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("", ["mine.py"], "name a function"),
        ("", ["other.py:make"], "no such file"),
        ("", ["mine.py:make"], "no function named make"),
        ("", ["mine.py:make", "--precision=fp8"], "unknown precision"),
        ("", ["mine.py:make", "--json=mine.py"], "is a script"),
        ("", ["mine.py:make", "--html=."], "cannot write"),
        ("def make(:", ["mine.py:make"], "SyntaxError"),
        ("def make():\n    raise SystemExit(0)", ["mine.py:make"], "mine.py:2: SystemExit"),
        ("def make():\n    return 1", ["mine.py:make"], "must return (model, loss)"),
    ],
)
def test_bad_input(audit, source, arguments, message):
    Path("mine.py").write_text(source)
    status, _, complaint = audit(*arguments)
    assert status == 2 and message in complaint


def test_another_environment_needs_only_torch(audit):
    Path("mine.py").write_text(
        "import sys\n"
        f"sys.path.append({str(MODELS.parent)!r})\n"
        "sys.modules.update(dict.fromkeys(['scipy', 'jinja2', 'rich', 'typer', 'psutil']))\n"
        "from audited_models import regression\n"
    )
    status, said, _ = audit("mine.py:regression", "--precision=bf16", "--python", sys.executable)
    assert status == 1 and "bf16: not safe: rounding is" in said


@pytest.mark.parametrize("elsewhere", [[], ["--python", sys.executable]])
def test_the_verdict_comes_before_the_search_and_survives_ctrl_c(tmp_path, elsewhere):
    (tmp_path / "mine.py").write_text(
        "import sys, time\n"
        f"sys.path.append({str(MODELS.parent)!r})\n"
        "from audited_models import regression\n"
        "def make():\n"
        "    model, loss = regression()\n"
        "    def stalls_under_a_plan():\n"
        "        if any('_replicate_for_data_parallel' in vars(each) for each in model):\n"
        "            print('searching', flush=True)\n"
        "            time.sleep(600)\n"
        "        return loss()\n"
        "    return model, stalls_under_a_plan\n"
    )
    arguments = ["audit", "mine.py:make", "--precision=bf16", "--json=a.json", *elsewhere]
    with subprocess.Popen(
        [sys.executable, "-m", "ampsuite", *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        before = "".join(itertools.takewhile("searching\n".__ne__, command.stdout))
        os.killpg(command.pid, signal.SIGINT)
        after = command.stdout.read()
    assert "bf16: not safe" in before and "interrupted before it found a plan" in after
    found = json.loads((tmp_path / "a.json").read_text())
    assert (command.returncode, found["safe"], found["interrupted"]) == (130, False, True)


def test_the_name_is_free_of_torch_until_it_is_used():
    code = (
        "import sys, ampsuite, ampsuite.diagnose.audit.page;"
        "assert 'torch' not in sys.modules and 'audit' not in vars(ampsuite)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
