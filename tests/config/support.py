"""Hypothesis strategies for config data, and helpers that write config files."""

from pathlib import Path
from textwrap import dedent

from hypothesis import strategies as st

from lightning_cfg import load_yaml

SYNTAX_FRAGMENTS = [
    *["no", "on", "1e-3", "010", "1_0", "null", "~", "", " ", "#", " #", ": ", ",", "[", "}", "'", '"', "\\"],
    *["\n", "\r", "\t", "\x85", "\xa0", "\u2028", "\ufeff", "é", "😀", "-", "? ", "*", "&", "!", "<<", "+"],
    *["|", "a", "a:b"],
]

texts = st.text(max_size=8) | st.lists(st.sampled_from(SYNTAX_FRAGMENTS), max_size=3).map("".join)
mapping_keys = texts | st.integers()
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts


def documents(leaves=scalars, keys=mapping_keys):
    def make_collections(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)

    return st.dictionaries(keys, st.recursive(leaves, make_collections, max_leaves=8), max_size=4)


def write_files(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dedent(text).lstrip("\n").encode())
    return path


def load_text(text, *args, **options):
    return load_yaml(write_files("config.yaml", text), *args, **options)
