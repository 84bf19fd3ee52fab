"""The entry point of ``lightning-cfg``. Only the requested command's module is imported."""

import gc
import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any, override

from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.errors import LightningCfgError
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

PROGRAM_NAME = "lightning-cfg"
# As in diff(1), status 1 is a result and status 2 an error. The others are 128 plus SIGINT and SIGPIPE.
_EXIT_ERROR, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 2, 130, 141

#: The summary of each command that has a module of the same name in ``commands/``.
_COMMANDS = {
    "show": "Print a checkpoint's config, model, hardware and score.",
    "diff": "Print the differences between two runs or config files.",
    "ls": "List the runs under a directory, with the settings that differ.",
    "verify": "Check checkpoints against their checksums.",
    "report": "Write an HTML page about one run or two.",
    "export": "Write a run's config, weights or model in another format.",
    "resolve": "Print a config with parents merged and placeholders resolved.",
    "set": "Change one value of a config file in place.",
}
_TRAINER_COMMANDS = {
    "fit": "Train the model of a config.",
    "validate": "Run the validation loop of a config's model.",
    "test": "Run the test loop of a config's model.",
    "predict": "Run the prediction loop of a config's model.",
}
#: These read any number of files, so they need garbage collection.
_MULTI_FILE_COMMANDS = frozenset({"ls", "verify"})


def main(argv: Sequence[str] | None = None) -> int:
    """Run one ``lightning-cfg`` command.

    Args:
        argv: The arguments after the program name. Defaults to ``sys.argv[1:]``.

    Returns:
        The exit status: 0 for success, 1 if the command found differences or damaged files, and 2 after
        an error, whose message is printed to standard error.

    Raises:
        Exception: Whatever the user's code raises during ``fit``, ``validate``, ``test`` or ``predict``.

    Example:
        >>> main(["export", "runs/baseline", "-o", "model.safetensors"])
        0
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        exit_status = _run_command(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again on exit.
        return _EXIT_BROKEN_PIPE
    except LightningCfgError as error:
        from lightning_cfg.cli.commands.output import print_message

        print_message(f"error: {error}", "red")
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return exit_status


class _LazySubparser(CommandParser):
    """Imports its command's module, and declares its arguments, only when it is the one that parses."""

    def __init__(self, *, command: str, **options: Any) -> None:
        super().__init__(**options)
        self._command = command

    @override
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if self._command in _TRAINER_COMMANDS:
            return Namespace(), []  # ConfigCLI parses the command line itself.
        module = import_module(f"lightning_cfg.cli.commands.{self._command}")
        module.add_arguments(self)
        self.set_defaults(run_command=module.run_command)
        return self.parse_intermixed_args(args, namespace), []


def _make_parser() -> CommandParser:
    parser = CommandParser(
        prog=PROGRAM_NAME, epilog=f"`{PROGRAM_NAME} COMMAND --help` lists a command's arguments."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", parser_class=_LazySubparser
    )
    for command, summary in (_COMMANDS | _TRAINER_COMMANDS).items():
        subparsers.add_parser(command, command=command, help=summary, description=summary)
    return parser


def _run_command(argv: Sequence[str] | None) -> int:
    parser = _make_parser()
    try:
        arguments = parser.parse_args(argv)
    except SystemExit:  # Raised only by --help, since CommandParser reports errors as exceptions.
        return 0
    if arguments.version:
        from importlib.metadata import version

        print(PROGRAM_NAME, version(PROGRAM_NAME))
    elif arguments.command is None:
        parser.print_help()
    elif arguments.command in _TRAINER_COMMANDS:
        from lightning_cfg.cli.commands.train import run_trainer_command

        run_trainer_command(PROGRAM_NAME, None if argv is None else list(argv))
    else:
        with nullcontext() if arguments.command in _MULTI_FILE_COMMANDS else defer_garbage_collection():
            exit_status = int(arguments.run_command(arguments) or 0)
            if argv is None:
                gc.freeze()  # The process exits next, and need not free a large model tree node by node.
        return exit_status
    return 0
