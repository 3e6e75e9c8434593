"""What must not reach a record: credentials, and a team's source unless it asks."""

import ast
import dataclasses
import json
from pathlib import Path

import pytest

from ampsuite.results.records.credentials import without_credentials, without_index_paths
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import (
    CaseText,
    Environment,
    Raised,
    Record,
    Result,
    ScenarioText,
    ScriptPair,
    pack_scripts,
    scripts_of,
)
from ampsuite.results.records.write import publishable_result, write_record

ROOT = Path(__file__).parents[3]
RANDOM = "Zq7Lm2Xw9Rt4Vb6Nc8Kd1Hs5"  # so that no scanner takes this file for a leak


@pytest.mark.parametrize(
    "text",
    [
        "https://ann:{}@example.org/simple/",
        "https://ann:a@b/{}@example.org/simple/",
        "https://{}@example.org/simple/",
        "failed to fetch `https://example.org/{}/acme/python/simple/torch/`",
        "https://example.org/t/ab-{}",
        "https://example.org/simple?t={}",
        "https://example.org/simple/?{}",
        "403 for https://b.example.org/w.pt?X-Amz-Credential=A%2Fb&X-Amz-Signature={}&x=1",
        "Max retries exceeded with url: /w.pt?sv=2024&sig={} (Caused by a timeout)",
        "https://github.com/acme/w.pt?token={}#top",
        "https://example.org/#access_token={}",
        *(f"refused {start}{{}}" for start in ("hf_", "ghp_", "glpat-", "sk-proj-", "xoxb-")),
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "Authorization: Basic {}",
        "headers={{'X-Api-Key': '{}'}}",
        '{{\\"password\\": \\"{}\\"}}',
        "AWS_SECRET_ACCESS_KEY={}",
        "Server=db;Password={};",
        "AccountKey={}==",
        "Command 'login --token {}' failed",
        "Command '['login', '--api-key', '{}']' failed",
        "invalid token: {}",
    ],
)
def test_a_credential_goes_and_a_second_pass_changes_nothing(text):
    clean = without_credentials(text.format(RANDOM))
    assert RANDOM[:6] not in clean and RANDOM[-6:] not in clean
    assert without_credentials(clean) == clean


@pytest.mark.parametrize(
    "text",
    [
        "size mismatch for class_token: copying a param with shape torch.Size([1, 1, 8])",
        "Expected query, key, and value to have the same dtype, but got key.dtype: c10::Half",
        "set pad_token='[PAD]' or eos_token=eos; max_tokens=512, token: 50256, token=None",
        "loss_per_token=0.123456",
        "Asking for hf_hub_download in task-specific-finetuning-v2-large, key=weight",
        "see https://github.com/pytorch/pytorch/issues/new?template=pt2-bug-report.yml",
        "https://github.com/pytorch/pytorch/blob/0123456789abcdef0123456789abcdef01234567/a.py#L3",
        "https://example.org:8443/whl/cu128/torch-2.9.1%2Bcu128-cp310-manylinux_2_28_x86_64.whl",
        "aten::add(Tensor self, Tensor? other=None, int[]? dim=None) -> Tensor. Did you mean it?",
    ],
)
def test_ordinary_text_stays(text):
    assert without_credentials(text) == text


def test_all_that_torch_and_the_built_in_cases_have_said_stays():
    def strings(data):
        if isinstance(data, dict):
            data = [value for key, value in data.items() if key not in ("scripts", "curves")]
        if isinstance(data, list):
            return {text for each in data for text in strings(each)}
        return {data} if isinstance(data, str) else set()

    files = sorted(ROOT.glob("reports/recorded/runs/*-cpu-*.json"))[-3:]
    texts = strings([json.loads(file.read_bytes()) for file in files])
    assert any("https://" in text for text in texts)
    cleaned = {text: without_credentials(text, is_code=text.startswith("def ")) for text in texts}
    assert [text for text in texts if cleaned[text] != text] == []


def test_an_installers_message_keeps_no_part_of_an_indexs_path():
    said = "Failed to fetch: `https://example.org/plain/words/simple/torch/`"
    assert without_index_paths(said) == said.replace("plain/words", "<secret>/<secret>")


def test_code_loses_its_literals_and_stays_code():
    kept = 'token = os.environ["HF_TOKEN"]\nlogin(token=token, header=f"token={token}")\n'
    kept += 'print("token: " + token + "!", input("Password: "), "x")\n'
    secret = [
        'HF_TOKEN = "{}"',
        "password: str = '''{}'''",
        'WANDB_KEY = (\n    "{}"\n)',
        'os.environ["DB_PASS"] = "{}"',
        'os.getenv("API_TOKEN", "{}")',
        'login(api_key="{}")  # or secret={}',
        'os.system("TOKEN={} fetch")',
    ]
    clean = without_credentials(kept + "\n".join(secret).replace("{}", RANDOM), is_code=True)
    assert clean == kept + "\n".join(secret).replace("{}", "<secret>") and ast.parse(clean)


def written(folder, text="", case=None, name="mine"):
    free = {"notes": {"n": text, "api_key": RANDOM}, "raised": Raised("E", text)}
    result = Result(f"{name}[a]", name, "error", False, "cpu", text, **free)
    environment = Environment("2.4.1", "cpu", packages={"ours": f"1.0 from hf_{RANDOM}"})
    record = Record(environment, [result], cases={name: case} if case else {})
    return read_record(write_record(record, folder))


def test_a_value_from_the_environment_or_a_case_file_goes_even_if_cut_short(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text('PASSWORD = "correct horse"')
    monkeypatch.setenv("AMPSUITE_CASES", str(tmp_path))
    monkeypatch.setenv("ACME_TOKEN", RANDOM)
    monkeypatch.setenv("DB_PASSWORD", "scaler")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "refused")
    record = written(tmp_path, f"refused correct horse, scaler, {RANDOM[:20]}", name="scaler")
    [result] = record.results
    assert result.message == result.raised.text == "refused <secret>, <secret>, <secret>"
    assert result.id == "scaler[a]" and RANDOM not in repr(record)


def test_a_message_loses_the_source_that_it_quotes_even_in_pytests_reports(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        'PASSWORD = "correct horse"\n\n\n\ndef f(a):\n    return our_trick(a,  a) + 1\n'
    )
    said = f'correct horse: File "{file}", line 6, in f def f(a): return our_trick(a, a [in f()]'
    result = Result("mine[a]", "mine", "error", False, "cpu", said, raised=Raised("E", said))
    shown = publishable_result(result, file)
    assert shown.message == shown.raised.text
    assert shown.message == f'<secret>: File "{file}", line 6, in f ... ... [in f()]'
    assert "our_trick" not in repr(written(tmp_path, said))


SOURCE = f'TOKEN = "{RANDOM}"\nour_model(token=TOKEN)\n'
CASE = CaseText(
    "Ours",
    doc=f"From https://example.org/w.pt?sig={RANDOM}",
    scenarios={"a": ScenarioText("", "cause", SOURCE, SOURCE), "b": ScenarioText(fixed=SOURCE)},
    folder="ampcases",
    scripts=pack_scripts({"mine[a]": ScriptPair(SOURCE, SOURCE)}),
)


@pytest.mark.parametrize("settings", ["", "publish-source = false", 'publish-source = "no"'])
def test_a_teams_source_stays_out_unless_it_is_asked_for(tmp_path, monkeypatch, settings):
    (tmp_path / "pyproject.toml").write_text(f"[tool.ampsuite]\n{settings}")
    monkeypatch.chdir(tmp_path)
    case = written(tmp_path, case=CASE).cases["mine"]
    assert case.scenarios == {"a": ScenarioText("", "cause", "", ""), "b": ScenarioText()}
    assert not case.scripts and case.title == "Ours" and RANDOM not in case.doc


def test_source_that_is_asked_for_is_packed_without_credentials(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.ampsuite]\npublish-source = true")
    monkeypatch.setenv("AMPSUITE_PROJECT", str(tmp_path))
    case, clean = written(tmp_path, case=CASE).cases["mine"], SOURCE.replace(RANDOM, "<secret>")
    assert case.scenarios["a"].broken == case.scenarios["b"].fixed == clean
    assert scripts_of(case) == {"mine[a]": ScriptPair(clean, clean)}


def test_a_built_in_case_is_written_as_it_is(tmp_path):
    case = dataclasses.replace(CASE, folder="")
    assert written(tmp_path, case=case).cases["mine"] == case


def test_published_code_keeps_its_paths_and_its_variables(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.ampsuite]\npublish-source = true")
    monkeypatch.setenv("AMPSUITE_PROJECT", str(tmp_path))
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    kept = 'ann = torch.load("/data/v2/model.pt") / 2\nopen(f"{folder}/store/x")\n'
    source = kept + 'open("/home/ann/w/x.pt")  # ask ann\n'
    case = dataclasses.replace(CASE, scripts=pack_scripts({"mine[a]": ScriptPair(None, source)}))
    published = scripts_of(written(tmp_path, case=case).cases["mine"])["mine[a]"].fixed
    assert published == kept + 'open("<home>/w/x.pt")  # ask <user>\n'
