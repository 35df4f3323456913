"""`python -m bench` reaches the report and every study."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench.__main__ import main
from bench.studies import STUDIES


def help_text(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [[], ["study"]])
def test_help_lists_the_studies(command, capsys):
    text = help_text(capsys, *command)
    assert all(f"\n  {name} " in text for name in STUDIES)


@pytest.mark.parametrize("command", ["report", *(f"study {name}" for name in STUDIES)])
def test_each_command_takes_its_own_options(command, capsys):
    assert help_text(capsys, *command.split()).startswith(f"usage: python -m bench {command}")


@pytest.mark.parametrize("arguments", [["study"], ["study", "paper"]])
def test_a_study_must_be_named(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_the_suites_need_no_extras():
    code = "import sys, bench.__main__; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"matplotlib", "sklearn", "laplace", "curvlinops", "pytest"} & set(loaded)
