"""The commands that reproduce the papers' experiments."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from surgseg.cli.options import Subcommands
from surgseg.cli.output import print_line, print_scores
from surgseg.trials import TASK_NAMES

_ENDOVIS_FOLDS = (0, 1, 2, 3)
_ENDOVIS_TASKS = ("binary", "parts", "type")


def add_commands(subcommands: Subcommands) -> None:
    """Add this module's commands.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    parser = subcommands.add(
        "evaluate",
        _evaluate_on_jigsaws,
        "Evaluate masks and context on JIGSAWS",
        ["--model", "--context", "--look-ahead", "--backend"],
    )
    parser.add_argument("data", help="the JIGSAWS directory")
    parser.add_argument("--results", type=Path, help="evaluate the results in this directory instead of a model")
    parser.add_argument("--split", default="test", help="test (the default), train, or comma-separated trial names")
    parser.add_argument("--labelled", action="store_true", help="only the trials that have ground-truth masks")
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="process only every n-th frame; 5 is enough for context"
    )
    parser.add_argument("--start", default="references", help="references (the default), first-mask, or an image model")
    parser.add_argument("--memory-frames", type=int, metavar="N", help="how many recent frames the memory holds")
    parser.add_argument("--clear-every", type=int, metavar="N", help="clear the memory after each window of n frames")
    parser.add_argument("--single-frames", action="store_true", help="segment each frame independently, without memory")

    parser = subcommands.add(
        "rebuild-context", _rebuild_context_models, "Fit the zoo's context models to JIGSAWS again", ["--out"]
    )
    parser.add_argument("data", type=Path, help="the JIGSAWS directory")
    parser.add_argument("--tasks", nargs="+", default=TASK_NAMES, choices=TASK_NAMES)

    parser = subcommands.add(
        "cross-validate", _cross_validate, "Train and evaluate on EndoVis 2017's four folds", ["--out"]
    )
    parser.add_argument("--config", type=Path, required=True, help="a recipe with EndoVis2017DataModule")
    parser.add_argument("--tasks", nargs="+", default=_ENDOVIS_TASKS, choices=_ENDOVIS_TASKS)
    parser.add_argument("--folds", nargs="+", type=int, default=_ENDOVIS_FOLDS, choices=_ENDOVIS_FOLDS)
    parser.add_argument(
        "--set", nargs="+", default=(), metavar="KEY=VALUE", help="override the recipe, as in trainer.max_epochs=10"
    )


def _evaluate_on_jigsaws(arguments: Namespace) -> None:
    from surgseg.experiments.jigsaws import Experiment, evaluate_results, select_trials
    from surgseg.experiments.trial_scores import format_scores

    dataset, trials = select_trials(arguments.data, arguments.split, arguments.labelled)
    experiment = Experiment(**{field.name: getattr(arguments, field.name) for field in fields(Experiment)})
    scores = (
        evaluate_results(arguments.results, dataset, trials) if arguments.results else experiment.run(dataset, trials)
    )
    print_line("\n".join(format_scores(scores)))


def _rebuild_context_models(arguments: Namespace) -> None:
    from surgseg.context import TASKS
    from surgseg.experiments.zoo_entries import rebuild_context_model
    from surgseg.utils.files import check_writable

    check_writable(arguments.out)
    for name in arguments.tasks:
        card = rebuild_context_model(TASKS[name], arguments.data, arguments.out / name)
        print_scores(arguments.out / name, card.scores)


def _cross_validate(arguments: Namespace) -> None:
    from surgseg.experiments import endovis
    from surgseg.utils.files import check_writable
    from surgseg.utils.lightning import pl

    check_writable(arguments.out)
    overrides = [f"--{setting}" for setting in arguments.set]
    scores = endovis.cross_validate(arguments.config, arguments.out, arguments.tasks, overrides, arguments.folds)
    pl.utilities.rank_zero_only(print_line)(endovis.table(scores))
