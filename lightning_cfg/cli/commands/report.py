"""``report``: write an HTML page about a run, and optionally its differences from another."""

from argparse import Namespace

from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.output import print_message
from lightning_cfg.cli.commands.paths import guard_output_file, resolve_run_path
from lightning_cfg.reporting.html.page import is_report, render_report
from lightning_cfg.reporting.overview import RunOverview
from lightning_cfg.utils.filesystem import open_atomic, strip_credentials


def add_arguments(parser: CommandParser) -> None:
    parser.add_run_argument()
    parser.add_run_argument("other", optional=True)
    parser.add_output_options("the output file (default: report.html); an earlier report is replaced")


def run_command(arguments: Namespace) -> None:
    other = RunOverview.from_path(resolve_run_path(arguments.other)) if arguments.other else None
    page = render_report(RunOverview.from_path(resolve_run_path(arguments.run)), other)
    output_path = arguments.output or "report.html"
    force = arguments.force or is_report(output_path)
    with guard_output_file(output_path, force), open_atomic(output_path) as stream:
        stream.write(page.encode())
    print_message(f"Wrote {strip_credentials(output_path)}")
