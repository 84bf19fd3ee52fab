"""Parse unquoted scalars."""

import math
import re

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = re.compile(
    rf"""[-+]?(?:
        (?P<decimal>{_DIGITS})
      | (?P<based>0x[0-9a-fA-F]+(?:_[0-9a-fA-F]+)*|0o[0-7]+(?:_[0-7]+)*|0b[01]+(?:_[01]+)*)
      | (?P<float>(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?)
    )""",
    re.VERBOSE,
)
_MAX_NUMBER_LENGTH = 3500  # Python converts up to 4,300 decimal digits, which are 3,571 in hexadecimal.


def _add_case_variants(constants: dict[str, object]) -> dict[str, object]:
    return {
        variant: value
        for text, value in constants.items()
        for variant in (text.lower(), text.title(), text.upper())
    }


#: Booleans in YAML 1.1 that are also common strings.
AMBIGUOUS_BOOLEANS = _add_case_variants({"yes": True, "no": False, "on": True, "off": False})
_CONSTANTS = {
    **AMBIGUOUS_BOOLEANS,
    **_add_case_variants({"true": True, "false": False, "null": None, "~": None, "": None}),
    **_add_case_variants({".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}),
    ".NaN": math.nan,
}


def parse_scalar(text: str) -> object:
    """Return the null, boolean or number that ``text`` represents, or else ``text`` itself."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    number = _NUMBER.fullmatch(text) if text[0] <= "9" and len(text) <= _MAX_NUMBER_LENGTH else None
    if number is None:
        return text
    if number.lastgroup == "float":
        value = float(text)
        return text if math.isinf(value) else value  # 123e4567 is a commit hash.
    return int(text, 10 if number.lastgroup == "decimal" else 0)


def parse_json_scalar(text: str) -> object:
    """Parse a JSON literal, including ``NaN`` and ``Infinity``, which Python's ``json`` module writes."""
    if text in _CONSTANTS or text.removeprefix("-").isdecimal():
        return parse_scalar(text)
    return float(text)
