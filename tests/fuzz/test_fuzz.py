"""Invalid input raises a ``LightningCfgError``, in bounded time and memory."""

import json
import pickle
import sys

import pytest

import lightning_cfg as lc
from lightning_cfg.checkpoint.reader.unpickler import unpickle
from lightning_cfg.errors import ConfigError, SelectorError
from tests.config.support import load_text, write_files
from tests.support import Regressor, run_python

SEED_COUNTS = {
    "configs": 250,
    "mappings": 300,
    "edits": 250,
    "selectors": 300,
    "schedules": 150,
    "documents": 80,
    "calls": 150,
    "records": 50,
    "files": 12,
    "json_configs": 200,
    "blobs": 200,
    "secrets": 200,
    "tensor_stores": 15,
    "run_files": 10,
    "resumes": 25,
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address space limit")
def test_readers_mutated_input_succeed_or_raise_package_error():
    stdout = run_python(
        "-m", "tests.fuzz", *(f"{name}={count}" for name, count in SEED_COUNTS.items())
    ).stdout
    outcomes = json.loads(stdout[stdout.index("{\n") :])
    assert {name: outcome["failures"] for name, outcome in outcomes.items()} == {
        name: {} for name in SEED_COUNTS
    }
    assert all(outcome["accepted"] for outcome in outcomes.values())
    # Redaction accepts any data, and no checkpoint depends on a status file or a version file.
    assert all(outcomes[name]["rejected"] for name in outcomes.keys() - {"secrets", "run_files"})


def make_reference_chain(template, length):
    return "a0: [1]\n" + "".join(f"a{i + 1}: {template.replace('@', f'${{a{i}}}')}\n" for i in range(length))


LONG_TEXT = "x" * 100_000
ALIASES = f"a: &a [{'*s,' * 200}]\nb: [{'*a,' * 200}]\n"
PLACEHOLDERS = "a: [" + "'${s}'," * 200 + "]\nb: [" + "'${a}'," * 200 + "]\n"
TOO_LARGE = "more than 1,000,000 values"
EXPANDING_CONFIGS = {
    "aliased text": (f"s: &s {LONG_TEXT}\n{ALIASES}", [], TOO_LARGE),
    "aliased key": (f"s: &s\n  ? {LONG_TEXT}\n  : 1\n{ALIASES}", [], TOO_LARGE),
    "repeated text": (f"s: {LONG_TEXT}\n{PLACEHOLDERS}", [], TOO_LARGE),
    "repeated key": (f"s:\n  ? {LONG_TEXT}\n  : 1\n{PLACEHOLDERS}", [], TOO_LARGE),
    "repeated set": (f"s: !!set {set(range(100))}\n{PLACEHOLDERS}", [], TOO_LARGE),
    "deep merge": (
        make_reference_chain("{x: '@'}", 2000) + "m: ${a1}",
        ["m={y: '${a2000}'}"],
        "more than 200 deep",
    ),
    "wide merge": (make_reference_chain("{x: '@', y: '@'}", 20) + "m: ${a1}", ["m={y: '${a20}'}"], TOO_LARGE),
}


@pytest.mark.parametrize("case", EXPANDING_CONFIGS)
def test_load_yaml_expanding_config_raises(case):
    text, overrides, message = EXPANDING_CONFIGS[case]
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+: .*{message}"):
        load_text(text, overrides=overrides)


def test_load_yaml_exponential_append_raises():
    write_files("parent.yaml", make_reference_chain("@", 22))
    with pytest.raises(ConfigError, match=TOO_LARGE):
        load_text("extends: parent.yaml\n" + "".join(f"a{i + 1}+: ${{a{i}}}\n" for i in range(22)))


def test_load_yaml_long_text_within_limits_succeeds():
    assert load_text(f"s: &s {LONG_TEXT}\na: [*s, '${{s}}']")["a"] == [LONG_TEXT, LONG_TEXT]


def test_readers_integer_beyond_digit_limit_do_not_crash():
    word = "0x" + "f" * 3900
    assert load_text(f"a: {word}") == {"a": word}
    assert unpickle(pickle.dumps(-(10**4200), 2)) == -(10**4200)
    with pytest.raises(ValueError, match="an integer of more than"):
        unpickle(pickle.dumps(10**5000, 2))
    with pytest.raises(ConfigError, match="lr_scale must be a positive number"):
        lc.Freeze("head", unfreeze=[{"epoch": 1, "lr_scale": 10**400}])


@pytest.mark.parametrize("pattern", ["(" * 1000, "a{99999999999}"], ids=["deep", "long"])
def test_freeze_uncompilable_pattern_raises(pattern):
    with pytest.raises(SelectorError, match="is malformed"):
        lc.freeze(Regressor(), f"re:{pattern}")
