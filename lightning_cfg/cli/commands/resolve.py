"""The ``resolve`` command: print a resolved config file. It is the user's own, so nothing is redacted."""

from argparse import Namespace

from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.origins import format_settings_with_origins
from lightning_cfg.cli.commands.output import print_document, print_json, print_lines
from lightning_cfg.config.dialect import dump_yaml
from lightning_cfg.config.loader import explain, load_yaml
from lightning_cfg.config.nodes import Origin
from lightning_cfg.config.run_config import escape_config


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a config file, or its URL")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as model.lr=3e-4")
    parser.add_argument("--language", help="replace the file's language")
    parser.add_argument("--explain", action="store_true", help="show each value's file, line and template")
    parser.add_argument(
        "--keep-unresolved", action="store_true", help="leave unknown placeholders as they are"
    )
    parser.add_json_flag()


def run_command(arguments: Namespace) -> None:
    keep_unresolved = arguments.keep_unresolved
    result = (explain if arguments.explain else load_yaml)(
        arguments.file,
        arguments.language,
        overrides=arguments.overrides,
        unresolved="keep" if keep_unresolved else "error",
    )
    if arguments.json:
        print_json({path: entry._asdict() for path, entry in result.items()} if arguments.explain else result)
    elif arguments.explain:
        print_lines(
            format_settings_with_origins(
                (path, value, Origin(*origin)) for path, (value, *origin) in result.items()
            )
        )
    else:
        print_document(dump_yaml(result if keep_unresolved else escape_config(result)))
