"""The argument parser of the commands, with the arguments that several of them share."""

import argparse
from typing import Any, NoReturn, override

from lightning_cfg.errors import LightningCfgError


class CommandParser(argparse.ArgumentParser):
    """A parser that raises ``LightningCfgError`` for a usage error, instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    @override
    def error(self, message: str) -> NoReturn:
        raise LightningCfgError(f"{message}. See `{self.prog} --help`.")

    def add_run_argument(self, name: str = "run", *, optional: bool = False) -> None:
        help_text = "a checkpoint, a run directory, or the URL of either"
        self.add_argument(name, metavar=name.upper(), nargs="?" if optional else None, help=help_text)

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_match_option(self, action_description: str) -> None:
        help_text = f"{action_description} only what SELECTOR matches, such as 'layers[-2:]'; repeatable"
        self.add_argument("--match", action="append", metavar="SELECTOR", help=help_text)

    def add_output_options(self, help_text: str) -> None:
        self.add_argument("-o", "--output", metavar="PATH", help=help_text)
        self.add_argument("--force", action="store_true", help="replace the output file if it exists")
