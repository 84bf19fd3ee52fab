"""``export``: write a run's config, weights or model in a format that other tools read."""

import os
import posixpath
import shlex
from argparse import Namespace

from lightning_cfg.checkpoint.tensor_store import write_full_checkpoint
from lightning_cfg.cli.commands.arguments import CommandParser
from lightning_cfg.cli.commands.output import print_document, print_message, print_warning, show_progress
from lightning_cfg.cli.commands.paths import guard_output_file, resolve_run_path, translate_write_errors
from lightning_cfg.config.run_config import dump_resolved_config
from lightning_cfg.errors import CheckpointError, LightningCfgError, TrustError, format_name_list
from lightning_cfg.graph.formats.yaml_text import format_yaml
from lightning_cfg.graph.redaction.redactor import REDACTED, redact_secrets
from lightning_cfg.reporting.export.safetensors_file import export_safetensors
from lightning_cfg.reporting.overview import RunOverview
from lightning_cfg.utils.filesystem import open_atomic, strip_credentials

_FORMATS_BY_EXTENSION = {
    ".yaml": "yaml",
    ".yml": "yaml",
    ".json": "fiddle",
    ".py": "python",
    ".safetensors": "safetensors",
    ".ckpt": "checkpoint",
}
_CONFIG_FORMATS = ("yaml", "fiddle", "python")
#: The formats to which each option applies.
_OPTION_FORMATS = {
    "recipe": _CONFIG_FORMATS,
    "match": ("safetensors",),
    **dict.fromkeys(("submodule", "preprocessor", "trust"), ("hf",)),
}


def add_arguments(parser: CommandParser) -> None:
    parser.add_run_argument()
    parser.add_argument(
        "--format", choices=list(_EXPORTERS), help="the output format (default: from the extension of PATH)"
    )
    parser.add_output_options("the output path (default for a config: standard output)")
    parser.add_argument(
        "--recipe",
        action="store_true",
        help="export the constructor arguments of the model, data, Trainer and optimizers, not the config",
    )
    parser.add_match_option("with safetensors, export")
    parser.add_argument(
        "--submodule", metavar="PATH", help="with hf, the network, if the model holds several"
    )
    parser.add_argument(
        "--preprocessor",
        action="append",
        metavar="PATH",
        help="with hf, a tokenizer or processor to write (default: all); repeatable",
    )
    parser.add_argument(
        "--trust",
        action="append",
        metavar="NAME",
        help="with hf, code that the checkpoint may run; repeatable",
    )


def run_command(arguments: Namespace) -> None:
    arguments.format = arguments.format or _infer_format(arguments.output)
    for option, formats in _OPTION_FORMATS.items():
        if getattr(arguments, option) and arguments.format not in formats:
            raise LightningCfgError(
                f"--{option} requires --format {' or '.join(formats)}, but the format is {arguments.format}."
            )
    if arguments.output is None and arguments.format not in _CONFIG_FORMATS:
        raise LightningCfgError(f"--format {arguments.format} requires an output path. Add -o PATH.")
    _EXPORTERS[arguments.format](resolve_run_path(arguments.run), arguments)


def _infer_format(output_path: str | None) -> str:
    extension = ".yaml" if output_path is None else posixpath.splitext(output_path)[1].lower()
    if extension not in _FORMATS_BY_EXTENSION:
        raise LightningCfgError(
            f"Cannot infer a format from -o {output_path}. Add --format, or use one of the extensions "
            f"{', '.join(_FORMATS_BY_EXTENSION)}."
        )
    return _FORMATS_BY_EXTENSION[extension]


def _export_config(run_path: str, arguments: Namespace) -> None:
    document = _format_config(RunOverview.from_path(run_path), arguments.format, arguments.recipe)
    if arguments.output is None:
        print_document(document)
    else:
        with guard_output_file(arguments.output, arguments.force), open_atomic(arguments.output) as stream:
            stream.write(document.encode())
        print_message(f"Wrote {strip_credentials(arguments.output)}")
    if REDACTED in document:
        print_warning(f"the run recorded no secrets. Fill in each {REDACTED} before you use this.")


def _format_config(overview: RunOverview, format_name: str, use_recipe: bool) -> str:
    record = overview.record
    values = redact_secrets(record.recipe) if use_recipe else overview.config
    if not values:
        hint = " Add --recipe for its constructor arguments." if record.recipe else ""
        raise CheckpointError(f"{record.name} holds no {'recipe' if use_recipe else 'config'}.{hint}")
    if format_name == "yaml":
        return format_yaml(values) if use_recipe else dump_resolved_config(values)
    from lightning_cfg.reporting.export import fiddle_config  # Imported on use: it needs torch.

    if format_name == "fiddle":
        return fiddle_config.format_fiddle_json(values, record)
    return fiddle_config.format_fiddle_code(values, record)


def _export_weights(run_path: str, arguments: Namespace) -> None:
    with guard_output_file(arguments.output, arguments.force), show_progress("Writing weights") as progress:
        keys = export_safetensors(run_path, arguments.output, match=arguments.match, progress=progress)
    print_message(f"Wrote {len(keys):,} tensors to {strip_credentials(arguments.output)}")


def _export_checkpoint(run_path: str, arguments: Namespace) -> None:
    with (
        guard_output_file(arguments.output, arguments.force),
        show_progress("Writing checkpoint") as progress,
    ):
        write_full_checkpoint(run_path, arguments.output, progress=progress)
    print_message(f"Wrote {strip_credentials(arguments.output)}")


def _export_pretrained(run_path: str, arguments: Namespace) -> None:
    directory = arguments.output
    if "://" in directory:
        raise LightningCfgError(f"--format hf requires a local directory for -o, got {directory}.")
    with translate_write_errors(directory):
        if os.path.exists(directory) and os.listdir(directory):
            raise LightningCfgError(f"{directory} is not empty. Pass a new or empty directory to -o.")
        from lightning_cfg.reporting.export.hugging_face import export_pretrained  # It needs torch.

        try:
            result = export_pretrained(
                run_path,
                directory,
                submodule=arguments.submodule,
                preprocessors=arguments.preprocessor,
                trusted=arguments.trust or (),
            )
        except TrustError as error:
            flags = shlex.join(word for entry in error.trusted_entries for word in ("--trust", entry))
            raise TrustError(f"{error}\nOn the command line, add {flags}") from None
    print_message(f"Wrote {', '.join(path or 'the model' for path in result.exported_paths)} to {directory}")
    if result.base_model:
        print_message(f"Active adapter: {', '.join(result.active_adapters)}\nBase model: {result.base_model}")
    if result.cast_tensors:
        names = format_name_list(result.cast_tensors, 4)
        print_warning(f"from_pretrained uses another dtype for {names}, so outputs can differ by rounding.")


_EXPORTERS = {
    **dict.fromkeys(_CONFIG_FORMATS, _export_config),
    "safetensors": _export_weights,
    "checkpoint": _export_checkpoint,
    "hf": _export_pretrained,
}
