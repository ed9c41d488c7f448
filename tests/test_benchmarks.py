"""Smoke tests of the scripts that produce the published figures."""

import re
import runpy
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BENCHMARKS = ROOT / "benchmarks"
SHARED_MODULES = {"labelled_video.py", "starts.py"}
SCRIPTS = [
    *(path for path in sorted(BENCHMARKS.glob("*.py")) if path.name not in SHARED_MODULES),
    ROOT / "recipes/training_videos.py",
]
DOCUMENTED_COMMANDS = sorted(
    {
        command.strip()
        for page in (ROOT / "docs").glob("*.md")
        for command in re.findall(r"python (benchmarks/[^`#\n]+)", page.read_text(encoding="utf-8"))
    }
)


@pytest.fixture
def run_script(monkeypatch):
    def run(path, *arguments):
        if "import resource" in path.read_text(encoding="utf-8"):
            pytest.importorskip("resource")  # Windows lacks it.
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        runpy.run_path(str(path), run_name="__main__")

    monkeypatch.setattr(sys, "path", [str(BENCHMARKS), *sys.path])
    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_prints_help(run_script, script, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_script(script, "--help")
    assert exit_info.value.code == 0
    assert "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("command", DOCUMENTED_COMMANDS)
def test_script_accepts_documented_command(run_script, command, monkeypatch):
    parse_args = ArgumentParser.parse_args

    def parse_and_exit(parser):
        parse_args(parser)
        sys.exit("parsed")

    monkeypatch.setattr(ArgumentParser, "parse_args", parse_and_exit)
    script, *arguments = shlex.split(command)
    with pytest.raises(SystemExit, match="parsed"):
        run_script(ROOT / script, *arguments)
