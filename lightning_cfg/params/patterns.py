"""Match user-supplied regular expressions with bounded time and memory. Imports no torch.

``re`` has no timeout, so the ``regex`` package does the matching. The syntax is that of ``re``.
"""

import re
import time
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from lightning_cfg.errors import SelectorError

BASE_TIMEOUT_SECONDS = 2.0
TIMEOUT_SECONDS_PER_PATH = 1e-4
#: `regex` unrolls the minimum count of each repetition when it compiles, at about 300 bytes per element.
MAX_UNROLLED_SIZE = 100_000

# An escape, a character class, a repetition count, or a literal brace.
_TOKEN = re.compile(r"\\N\{[^}]*\}|\\.|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|\{(?:\d+|\d*,\d*)\}|\{", re.DOTALL)
_ESCAPE_OR_BRACKET = re.compile(r"(\\.)|\[", re.DOTALL)


def match_paths(pattern: str, paths: list[str], *, full_match: bool = True) -> list[bool]:
    """Return for each path whether ``pattern`` matches all of it or, without ``full_match``, any part of it.

    Raises:
        SelectorError: If the pattern exceeds the limit on time or on size.
    """
    import regex  # Imported on use, to keep the CLI's startup short.

    subject = f"The selector {'re:' + pattern!r}"
    if (size := _compute_unrolled_size(_parser.parse(pattern))) > MAX_UNROLLED_SIZE:
        raise SelectorError(
            f"{subject} expands to {size:,} elements, and the limit is {MAX_UNROLLED_SIZE:,}. "
            "Reduce its repetition counts, or use a glob."
        )
    timeout = BASE_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_PATH * len(paths)
    try:
        compiled = regex.compile(_TOKEN.sub(_escape_extensions, pattern), regex.VERSION0, cache_pattern=False)
        match = compiled.fullmatch if full_match else compiled.search
        deadline = time.monotonic() + timeout
        return [match(path, timeout=max(deadline - time.monotonic(), 0)) is not None for path in paths]
    except (regex.error, RecursionError) as error:
        raise SelectorError(f"{subject} is malformed: {error}") from None
    except (TimeoutError, MemoryError):
        raise SelectorError(
            f"{subject} exceeded the timeout of {timeout:.1f} s, or ran out of memory, on the model's paths. "
            "Remove nested repetitions such as (.*)*, or use a glob."
        ) from None


def _escape_extensions(token: re.Match[str]) -> str:
    """Escape text that is literal in ``re`` but not in ``regex``: ``a{e}`` and ``[[:alpha:]]``."""
    if token["set"]:
        return "[" + _ESCAPE_OR_BRACKET.sub(lambda match: match[1] or r"\[", token[0][1:])
    return r"\{" if token[0] == "{" else token[0]


def _compute_unrolled_size(parsed: Any) -> int:
    """Return an upper bound on the element count of a parsed pattern after its repetitions are unrolled."""
    if not isinstance(parsed, _parser.SubPattern | list | tuple):
        return 0
    if isinstance(parsed, _parser.SubPattern):
        repeat_opcodes = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)
        return sum(
            1 + _compute_unrolled_size(arguments) * (arguments[0] + 1 if opcode in repeat_opcodes else 1)
            for opcode, arguments in parsed.data
        )
    return sum(map(_compute_unrolled_size, parsed))
