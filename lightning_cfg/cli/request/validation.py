"""Report keys and flags that would have no effect, or not the expected one."""

import difflib
import re
from collections.abc import Collection, Iterable

from lightning_cfg.cli.request.merging import CLASS_SECTIONS
from lightning_cfg.config.key_names import is_user_key
from lightning_cfg.config.nodes import Node, Template, describe_type, find_key, iter_descendants
from lightning_cfg.config.overrides import CLASS_KEYS, Override
from lightning_cfg.config.pool_names import PoolNames
from lightning_cfg.errors import ConfigError, emit_warning, format_suggestions
from lightning_cfg.graph.redaction.redactor import REDACTED
from lightning_cfg.saving.settings import CHECKPOINT_KEYS
from lightning_cfg.utils.key_paths import format_path

#: The top-level keys that this package's callbacks and accessors read.
PACKAGE_KEYS = (
    *("checkpoint", "corpus", "freeze", "hardware"),
    *("language_model", "languages", "pool_names", "resume"),
)

_REFERENCE = re.compile(r"\$\{\s*\.*([^${}\[:\s]+)")
_MISSPELLING_SIMILARITY = 0.8


def check_keys(
    layers: list[Node], merged: Node, overrides: list[Override], declared: Collection[str], names: PoolNames
) -> None:
    """Reject a flag that nothing reads and a misspelled top-level key, and warn about other unused keys.

    Args:
        layers: The files. A placeholder in one counts as a use even if a later value replaces it.
        merged: The merged files, without the flags.
        overrides: The flags.
        declared: The top-level keys that the parser accepts.
        names: The paths of the pool and the language.
    """
    references = _find_references([*layers, merged, *(override.value for override in overrides)])
    last_values = {str(key): node for layer in layers for key, node in layer.value.items()}
    for override in overrides:
        key = override.keys[0]
        is_referenced = any(override.keys[: len(path)] == path[: len(override.keys)] for path in references)
        if key not in {*declared, *PACKAGE_KEYS} and (len(override.keys) == 1 or not is_referenced):
            _check_aliased_flag(override, last_values.get(key))
        if is_referenced or key in declared:
            continue
        if key == "checkpoint":
            _check_checkpoint_flag(override, merged)
        elif key not in PACKAGE_KEYS:
            _check_resolved_flag(override, last_values, names)
            if not _is_name_path(override, names):
                known_keys = [*declared, *PACKAGE_KEYS, *names, *map(format_path, references)]
                _check_unknown_flag(override, merged, known_keys)

    paths = [*references, names.pool_path, names.member_path]
    used_keys = {"extends", *declared, *PACKAGE_KEYS, *(path[0] for path in paths)}
    # Only the last value counts here, because an alias keeps its anchor's value whatever a child sets.
    used_keys |= {key for key, node in last_values.items() if _is_exempt(key, node)}
    _report_unused_keys(merged, used_keys)


def check_redactions(root: Node, declared: Collection[str]) -> None:
    """Reject an argument that has the marker of a secret which a snapshot or an export omits."""
    for key in root.value.keys() & declared:
        for node in iter_descendants(root.value[key]):
            if isinstance(node.value, str) and REDACTED in node.value:
                raise ConfigError(f"{node.origin}: the snapshot omits this secret. Pass it as a flag.")


def check_sections(root: Node, declared: Collection[str]) -> None:
    """Reject the mistakes that jsonargparse reports with a traceback, or without naming the key."""
    trainer = root.value.get("trainer")
    if trainer and trainer.value is not None and type(trainer.value) is not dict:
        raise ConfigError(f"{trainer.origin}: trainer must be a mapping, got {describe_type(trainer)}.")
    for name, section in root.value.items():
        is_class_section = name in CLASS_SECTIONS and name in declared and type(section.value) is dict
        for key, node in section.value.items() if is_class_section and "class_path" in section.value else ():
            if key not in CLASS_KEYS and node.value is not None:
                raise ConfigError(
                    f"{node.origin}: {name} has a class_path, so {key!r} belongs under {name}.init_args."
                    + format_suggestions(str(key), CLASS_KEYS)
                )


def _check_aliased_flag(override: Override, file_value: Node | None) -> None:
    if file_value and _is_aliased(file_value):
        raise ConfigError(
            f"{override.value.source} would not change the aliases of {file_value.origin}, which are copies. "
            f"Replace them with ${{{format_path(override.keys)}}}, or set those values directly."
        )


def _check_resolved_flag(override: Override, last_values: dict[str, Node], names: PoolNames) -> None:
    """Reject a flag for a key whose placeholders are already resolved."""
    key = override.keys[0]
    file_value, corpus = last_values.get(key), last_values.get("corpus")
    resolved = file_value if file_value and file_value.is_recorded and not is_user_key(key) else None
    if _is_name_path(override, names) and corpus and type(corpus.value) is str:  # As `resolve` writes it.
        resolved = corpus
    if resolved:
        raise ConfigError(
            f"{override.value.source} would have no effect, because the placeholders of {resolved.source} "
            "are already resolved. Set the values directly, or start from the original config."
        )


def _check_unknown_flag(override: Override, merged: Node, known_keys: list[str]) -> None:
    if not _has_path(merged, override.keys):
        flag = override.value.source
        suggestions = format_suggestions(flag, {f"--{key}" for key in (*known_keys, *merged.value)})
        raise ConfigError(
            f"Nothing uses {flag}: it is not an argument, a config key or a placeholder.{suggestions}"
        )


def _check_checkpoint_flag(override: Override, merged: Node) -> None:
    """Reject a flag that adds a key to ``checkpoint``. Only a file can add the user's own keys."""
    keys = override.keys
    if len(keys) > 1 and keys[1] not in CHECKPOINT_KEYS and not _has_path(merged, keys):
        suggestions = format_suggestions(keys[1], CHECKPOINT_KEYS)
        raise ConfigError(f"Nothing uses {override.value.source}.{suggestions}")


def _report_unused_keys(merged: Node, used_keys: set[str]) -> None:
    unused = {
        str(key): node for key, node in merged.value.items() if str(key).partition(".")[0] not in used_keys
    }
    for key, node in unused.items():
        matches = difflib.get_close_matches(key.lower(), used_keys, n=1, cutoff=_MISSPELLING_SIMILARITY)
        if key == "seed" and "seed_everything" not in merged.value:
            matches = ["seed_everything"]
        if matches:
            raise ConfigError(
                f"{node.origin}: nothing uses the key {key!r}. Did you mean {matches[0]!r}? "
                f"If your own code reads it, name it _{key}."
            )
    # A value without a line comes from a mapping, whose placeholders may be resolved already.
    if names := ", ".join(f"{key!r} ({node.origin})" for key, node in unused.items() if node.line):
        emit_warning(f"Nothing uses {names}. Remove the key, or start its name with _ to keep it as a note.")


def _find_references(roots: Iterable[Node]) -> set[tuple[str, ...]]:
    """Return the path in each placeholder, up to its first nested placeholder."""
    return {
        tuple(path.rstrip(".").split("."))
        for root in roots
        for node in iter_descendants(root)
        if isinstance(node, Template) and node.value
        for path in _REFERENCE.findall(node.value)
    }


def _is_name_path(override: Override, names: PoolNames) -> bool:
    return any(override.keys[: len(path)] == path for path in (names.pool_path, names.member_path))


def _is_exempt(key: str, node: Node) -> bool:
    return is_user_key(key) or node.is_recorded or _is_aliased(node)


def _is_aliased(node: Node) -> bool:
    return any(descendant.is_aliased for descendant in iter_descendants(node))


def _has_path(node: Node, keys: tuple[str, ...]) -> bool:
    while keys and not isinstance(node, Template):
        match = find_key(node.value, keys)
        if match is None:
            return False
        key, segment_count = match
        node, keys = node.value[key], keys[segment_count:]
    return True
