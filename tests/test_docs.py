"""Runs the `python` and `sh` blocks of this manual and of the last release's, and parses their other code."""

import re
import shlex
import shutil
import subprocess
from functools import wraps
from pathlib import Path
from pkgutil import resolve_name

import pytest
from factories import write_mask_dataset, write_video
from pytorch_lightning import Trainer

from surgseg.cli import build_parser, main
from surgseg.cli.models import RECIPE_COMMANDS
from surgseg.context import write_labels
from surgseg.data.synthetic import render_frame
from surgseg.inference.jobs.masks import load_task
from surgseg.media.mask_folder import write_masks
from surgseg.registry import ARCHITECTURES

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
RELEASE_COMMIT = "192638e"
RELEASED_GUIDES = (
    *("context", "data", "extending", "files", "fine-tuning", "index", "metrics", "own-code", "reports"),
    *("results", "scene-check", "speed", "tracking", "your-scene", "zoo"),
)
RELEASED_PAGES = ["README.md", *(f"docs/{name}.md" for name in RELEASED_GUIDES)]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if CODE_BLOCK.search(page.read_text())]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that the manual's code refers to."""
    root, frames = tmp_path_factory.mktemp("docs"), [render_frame(index / 30) for index in range(20)]
    shutil.copy(write_video(root / "trial.avi", [frame.image for frame in frames]), root / "second.mp4")
    shutil.copy(root / "second.mp4", root / "operation.mp4")
    write_mask_dataset(root / "my_frames", count=3)
    (root / "labels").mkdir()
    for trial in "ab":
        write_labels(root / f"labels/{trial}.txt", [(number, *frame.states) for number, frame in enumerate(frames)])
        for number, frame in enumerate(frames, 1):
            write_masks(root / "trials" / trial, number, frame.masks)
    return root


@pytest.fixture
def working_directory(input_directory, tmp_path, monkeypatch):
    original_fit = Trainer.fit

    @wraps(original_fit)
    def fit_two_epochs(trainer, *args, **kwargs):
        trainer.fit_loop.max_epochs = min(trainer.max_epochs, 2)
        return original_fit(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "fit", fit_two_epochs)
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("surgseg.registry.ARCHITECTURES", dict(ARCHITECTURES))


def parse_commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [tokens[1:] for tokens in lines if tokens[:1] == ["surgseg"]]


def run_blocks(blocks):
    namespace = {}
    for language, filename, text in blocks:
        if filename:
            Path(filename).write_text(text)
            if "task" in filename:
                assert load_task(filename).states
        elif language == "python":
            exec(text, namespace)
        elif language == "py":
            compile(text, "the manual", "exec")
        for arguments in parse_commands(text):
            if language == "sh":
                assert main(arguments) == 0
            elif arguments[0] in RECIPE_COMMANDS:
                assert (ROOT / arguments[arguments.index("--config") + 1]).is_file()
            else:
                assert build_parser().parse_args(arguments).handler


def read_released_file(path):
    if subprocess.run(["git", "cat-file", "-e", RELEASE_COMMIT], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("The release is not in this clone's history")
    return subprocess.check_output(["git", "show", f"{RELEASE_COMMIT}:{path}"], cwd=ROOT, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_code_runs(page, working_directory):
    run_blocks(CODE_BLOCK.findall(page.read_text()))


@pytest.mark.parametrize("page", RELEASED_PAGES)
def test_released_manual_code_runs(page, working_directory):
    released_blocks = CODE_BLOCK.findall(read_released_file(page))
    assert released_blocks
    current_blocks = CODE_BLOCK.findall((ROOT / page).read_text()) if (ROOT / page).exists() else []
    if not set(released_blocks) <= set(current_blocks):  # otherwise test_manual_code_runs covers them
        run_blocks(released_blocks)


def test_released_api_names_resolve():
    names = re.findall(r"^::: (\S+)", read_released_file("docs/api.md"), re.MULTILINE)
    assert len(names) > 50
    assert all(map(resolve_name, names))


@pytest.mark.parametrize("example", ["context_from_masks", "endovis_folds", "prompt_object"])
def test_released_example_imports_resolve(example):
    imports = re.findall(r"^from (surgseg\S*) import (.+)", read_released_file(f"examples/{example}.py"), re.MULTILINE)
    assert imports
    assert all(resolve_name(f"{module}:{name}") for module, names in imports for name in names.split(", "))
