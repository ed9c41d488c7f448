"""The commands that train, list, export and time models."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from surgseg.cli.options import Subcommands
from surgseg.cli.output import print_line

RECIPE_COMMANDS = {
    "fit": "Train a model by a recipe",
    "validate": "Evaluate a recipe's model on its validation data",
    "test": "Evaluate a recipe's model on its test data, also per task or sequence",
}
"""The commands whose arguments `LightningCLI` parses, with their descriptions."""


def add_commands(subcommands: Subcommands) -> None:
    """Add this module's commands.

    Args:
        subcommands: The top-level parser's subcommands.
    """
    for name, description in RECIPE_COMMANDS.items():
        subcommands.add(name, None, description)

    parser = subcommands.add("zoo", _inspect_zoo, "List, show or verify the pretrained models")
    parser.add_argument("action", nargs="?", default="list", choices=("list", "show", "verify"))
    parser.add_argument("name", nargs="?", default="*", help="a name or a wildcard")
    parser.add_argument("--data", type=Path, help="the directory of the data sets, for verify to reproduce the scores")

    subcommands.add("export", _export_model, "Write a model as ONNX", ["--model", "--out", "--size"])

    parser = subcommands.add(
        "bench", _benchmark_model, "Time a model beside the paper's configuration", ["--model", "--backend", "--size"]
    )
    parser.add_argument("video", nargs="?", help="by default the synthetic scene")
    parser.add_argument("--objects", type=int, default=4)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--no-paper", dest="paper", action="store_false", help="skip the paper's configuration")


def _inspect_zoo(arguments: Namespace) -> None:
    from surgseg.zoo import read_cards, verify_entries

    if arguments.action != "verify":
        for name, card in read_cards(arguments.name).items():
            print_line(f"{name:30} {card.description}" if arguments.action == "list" else f"# {name}\n{card.to_yaml()}")
        return
    measure_scores = None
    if arguments.data:
        from surgseg.experiments.zoo_entries import measure_card_scores

        measure_scores = partial(measure_card_scores, data_directory=arguments.data)
    for line in verify_entries(arguments.name, measure_scores):
        print_line(line)


def _export_model(arguments: Namespace) -> None:
    from surgseg.utils.files import check_writable

    check_writable(arguments.out.parent)
    from surgseg.inference.export import export
    from surgseg.registry import load_trained

    for path in export(load_trained(arguments.model), arguments.out, size=arguments.size):
        print_line(str(path))


def _benchmark_model(arguments: Namespace) -> None:
    from surgseg.experiments.bench import run_benchmark

    lines = run_benchmark(
        arguments.model,
        video=arguments.video,
        size=arguments.size,
        objects=arguments.objects,
        frames=arguments.frames,
        backend=arguments.backend,
        paper=arguments.paper,
    )
    for line in lines:
        print_line(line)
