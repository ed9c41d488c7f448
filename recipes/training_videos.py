"""Prints the paths of a JIGSAWS task's training videos, null-terminated for `xargs -0`.

python recipes/training_videos.py ROOT TASK
"""

from argparse import ArgumentParser
from pathlib import Path

from surgseg.experiments.jigsaws import select_trials
from surgseg.trials import TASK_NAMES


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the JIGSAWS directory")
    parser.add_argument("task", choices=TASK_NAMES)
    arguments = parser.parse_args()
    dataset, trials = select_trials(arguments.root, "train")
    for trial in trials:
        if trial.task == arguments.task:
            print(dataset.get_video_path(trial), end="\0")


if __name__ == "__main__":
    main()
