import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_digits_reaches_97_percent(capsys):
    accuracy = runpy.run_path(str(EXAMPLES / "digits.py"))["main"]()
    assert accuracy >= 0.97
    assert "machine: native" in capsys.readouterr().out
