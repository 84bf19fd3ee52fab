"""Find the code of a lambda or inner function in the function that encloses it."""

from types import CodeType
from typing import Any

from lightning_cfg.errors import GraphError
from lightning_cfg.reflection.bytecode import iter_nested_code, unwrap_function
from lightning_cfg.reflection.fingerprints import (
    BYTECODE_PREFIX,
    SOURCE_PREFIX,
    compute_bytecode_fingerprint,
    compute_fingerprint,
    find_syntax,
)
from lightning_cfg.reflection.format_1_fingerprints import compute_format_1_addresses
from lightning_cfg.reflection.stored_names import get_qualified_name

# One version of each compiler behavior: Python 3.12 began to inline comprehensions.
_FORMAT_1_MINOR_VERSIONS = (11, 13)


def list_inner_code(outer: Any, name: str) -> list[CodeType]:
    """Return the code of each function called ``name`` that is defined inside ``outer``."""
    function = unwrap_function(outer)
    return [code for code in iter_nested_code(function.__code__) if code.co_name == name] if function else []


def find_inner_code(outer: Any, name: str, fingerprint: str | None, variables: set[str]) -> CodeType:
    """Return the current code of a stored inner function.

    Args:
        outer: The enclosing function.
        name: The function's name, which is ``<lambda>`` for a lambda.
        fingerprint: The stored fingerprint. Format 1 has none for the only function of its name.
        variables: The names of the stored closure variables.

    Raises:
        GraphError: If no function inside ``outer`` matches.
    """
    candidates = list_inner_code(outer, name)
    if fingerprint is None:
        matches = candidates if len(candidates) == 1 else []
    elif fingerprint.startswith(SOURCE_PREFIX):
        matches = [code for code in candidates if compute_fingerprint(code) == fingerprint]
    elif fingerprint.startswith(BYTECODE_PREFIX):
        matches = [code for code in candidates if compute_bytecode_fingerprint(code) == fingerprint]
    else:
        matches = _match_format_1_address(candidates, fingerprint)
    if matches and set(matches[0].co_freevars) == variables:
        return matches[0]

    problem = "has changed since the save. Restore its code"
    if fingerprint and fingerprint.startswith(BYTECODE_PREFIX):
        problem = "was saved without source, and its bytecode differs. Use the same code and Python version"
    elif fingerprint and not all(map(find_syntax, candidates)):
        problem = "cannot be verified, because its source file is missing or was edited after the import"
        problem += ". Import it from its source"
    raise GraphError(
        f"The function {name} inside {get_qualified_name(outer)} {problem}, "
        "or build the model yourself and pass it as into=."
    )


def _match_format_1_address(candidates: list[CodeType], address: str) -> list[CodeType]:
    """Return the one function that has ``address`` under any Python, or nothing if that is ambiguous."""
    if not all(map(find_syntax, candidates)):
        return []
    indices = {
        index
        for minor_version in _FORMAT_1_MINOR_VERSIONS
        for index, candidate_address in enumerate(compute_format_1_addresses(candidates, minor_version))
        if candidate_address == address
    }
    return [candidates[indices.pop()]] if len(indices) == 1 else []
