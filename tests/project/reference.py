"""Generate the API section of docs/reference.md from the docstrings: python -m tests.project.reference"""

import inspect
import re
import textwrap

import docstring_parser

import lightning_cfg as lc
from lightning_cfg.utils.signatures import get_signature
from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
API_HEADING = "## API\n"


def get_public_callables():
    """Return the public classes and functions by name, without exceptions and the `to_config` instance."""
    values = {name: getattr(lc, name) for name in sorted(lc.__all__)}
    return {
        name: value
        for name, value in values.items()
        if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, BaseException))
    }


def format_signature(name, target):
    signature = get_signature(target)
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def parse_docstring(target):
    return docstring_parser.parse(inspect.getdoc(target), docstring_parser.DocstringStyle.GOOGLE)


def format_text(text):
    return " ".join(text.replace("``", "`").split())


def format_entry(name, target):
    docstring = parse_docstring(target)
    summary = format_text(re.split(r"\n\n", inspect.getdoc(target))[0])
    blocks = [f"### `{name}`", f"`{format_signature(name, target)}`", summary]
    rows = [
        f"| `{parameter.arg_name}` | {format_text(parameter.description).replace('|', r'\|')} |"
        for parameter in docstring.params
        if parameter.args[0] == "param"
    ]
    if rows:
        blocks.append("\n".join(["| Parameter | Meaning |", "|---|---|", *rows]))
    if returns := re.search(r"^(Returns|Yields):\n((?: {4}.*\n?)+)", inspect.getdoc(target), re.MULTILINE):
        blocks.append(
            textwrap.fill(f"**{returns[1]}:** {format_text(returns[2])}", 120, break_on_hyphens=False)
        )
    if docstring.raises:
        blocks.append(f"**Raises:** {', '.join(f'`{error.type_name}`' for error in docstring.raises)}")
    return "\n\n".join(blocks)


def main():
    introduction = PAGE.read_text().partition(API_HEADING)[0]
    note = "This section is generated from the docstrings by `python -m tests.project.reference`."
    entries = [format_entry(name, target) for name, target in get_public_callables().items()]
    PAGE.write_text(introduction + "\n\n".join([API_HEADING.strip(), note, *entries]) + "\n")


if __name__ == "__main__":
    main()
