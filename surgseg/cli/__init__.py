"""The `surgseg` command line interface, with one module per command group.

A handler imports the library inside its function, so that `--help` is instant and only the commands that need torch
load it.
"""

import runpy
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from surgseg import __version__
from surgseg.cli import adaptation, experiments, masks, models, score, videos
from surgseg.cli.options import Subcommands
from surgseg.cli.output import TRACEBACK_OPTION, configure_streams, print_error
from surgseg.utils.signals import SIGTERM_EXIT_STATUS

SIGINT_EXIT_STATUS = 130


def build_parser() -> ArgumentParser:
    """Build the argument parser.

    Returns:
        A parser that sets `handler` to the function that runs the parsed command.
    """
    parser = ArgumentParser("surgseg", description="Segment robotic surgery video and infer its context.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(TRACEBACK_OPTION, action="store_true", help="with any command: print an error's traceback")
    subcommands = Subcommands(parser)
    for group in (videos, adaptation, masks, score, models, experiments):
        group.add_commands(subcommands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and report any error in one line.

    Args:
        argv: The arguments, by default those of the process.

    Returns:
        The exit status.

    Raises:
        SystemExit: For `--help` and for usage errors.
    """
    main_spec = sys.modules["__main__"].__spec__
    if argv is None and main_spec and main_spec.name == "__main__":
        # A zip launcher, such as pip's surgseg.exe. Lightning starts further ranks with `python -m <spec name>`, so
        # continue as `python -m surgseg`, which exits with the command's status.
        runpy.run_module("surgseg", run_name="__main__", alter_sys=True)
    configure_streams()
    argv = list(sys.argv[1:] if argv is None else argv)
    # Removed here, because Lightning's parser handles the recipe commands.
    show_traceback = TRACEBACK_OPTION in argv
    argv = [argument for argument in argv if argument != TRACEBACK_OPTION]
    try:
        return _run_command(argv, show_traceback)
    except SystemExit as error:
        if error.code != SIGTERM_EXIT_STATUS:
            raise
        print_error(error, show_traceback)
        return SIGTERM_EXIT_STATUS
    except KeyboardInterrupt as error:
        print_error(error, show_traceback)
        return SIGINT_EXIT_STATUS
    except Exception as error:
        print_error(error, show_traceback)
        return 1


def _run_command(argv: list[str], show_traceback: bool) -> int:
    if argv and argv[0] in models.RECIPE_COMMANDS:
        from surgseg.training import run_recipe

        run_recipe(argv[0], argv[1:])
        return 0
    arguments = build_parser().parse_args(argv)
    arguments.traceback = show_traceback
    return arguments.handler(arguments) or 0
