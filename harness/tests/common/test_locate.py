import pytest

from ampsuite.common.paths import is_helper


@pytest.mark.parametrize(
    ("source", "helps"),
    [
        ("CASE = build()", False),
        ("case = model_case(net)", False),
        ("scenarios = [case.Scenario('a', broken, fixed)]", False),
        ("if True:\n    Control('a', form)\nnot python", False),
        ("def control(form):\n    return Control('a', form)", True),
        ("name = snake_case(UPPERCASE)\nsuite = TestCase()", True),
    ],
)
def test_a_file_that_builds_scenarios_is_no_helper(tmp_path, source, helps):
    (tmp_path / "file.py").write_text(source)
    assert is_helper(tmp_path / "file.py") == helps
