import argparse
import functools
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_cfg as lc
from tests.reporting.example_runs import MARKUP, PASSWORD, TiedModel, save_config, save_run
from tests.support import Regressor


def test_show_recorded_run_prints_summary(runs, program):
    result = program("show", "runs/wide")
    counts = lc.count_params(lc.load("runs/wide/last.ckpt"))
    score = lc.read_snapshot("runs/wide").section("folder")["score"]
    assert result.status == 0 and result.err == ""
    assert {
        "runs/wide/last.ckpt",
        "Saved at epoch 0 · step 4",
        f"Best val_loss {score:.5g} in epoch=0-step=4.ckpt",
        "after importing tests.reporting.example_runs",
        str(counts),
        "backbone Sequential 56 frozen",
        "└ 0-47 Sequential 48 x 127",
        "echo Linear shares head.weight",
        "lr: 0.02",
        "password: <redacted>",
    } <= set(result.lines)
    assert f"torch {torch.__version__}" in result.out and "1 x cpu" in result.out


def test_show_explain_prints_origins(runs, program):
    lines = program("show", "runs/wide", "--explain").lines
    assert "model.lr = 0.02 # wide.yaml:3" in lines
    assert 'checkpoint.dir = "runs/wide" # base.yaml:8, from runs/${name}' in lines


def test_show_json_with_selectors_counts_selection(runs, program):
    data = program("show", "runs/wide", "--json", "--match", "blocks[-2:]", "--match", "not *.bias").json
    expected = lc.count_params(TiedModel(48, 7, 0), ["blocks[-2:]", "not *.bias"])
    assert data["model"]["total"] == expected.total
    assert list(data["model"]["parameters"]) == [f"blocks.{i}.{j}.weight" for i in (46, 47) for j in (0, 1)]
    assert data["model"]["ties"] == {"echo.weight": "head.weight"}
    assert (data["step"], data["config"]["model"]["width"]) == (4, 7)
    assert "Did you mean 'blocks'" in program("show", "runs/wide", "--match", "block").err
    assert "└ 0-47 Sequential 48 x 127" not in program("show", "runs/wide", "--depth", "1").lines


def test_show_plain_checkpoint_prints_available_facts(runs, program):
    (path,) = Path("stock/version_0/checkpoints").iterdir()
    (state,) = torch.load(path)["callbacks"].values()
    data = program("show", "stock/version_0", "--json").json
    best = {"monitor": "val_loss", "score": float(state["best_model_score"]), "mode": "max"}
    assert data["best"].items() >= best.items()
    assert (data["model"]["total"], data["model"]["trainable"]) == (121, None)
    assert data["config"] == {
        "datamodule": {"batch_size": 4},
        "hidden": 8,
        "api_key": "<redacted>",
        "note": MARKUP,
    }
    assert "Reload only with into=, since no Snapshot recorded the model" in program("show", path).lines


def test_show_secret_in_namespace_is_redacted(program):
    torch.save({"hyper_parameters": {"args": argparse.Namespace(api_key=PASSWORD)}}, "a.ckpt")
    assert PASSWORD not in program("show", "a.ckpt").out


def test_show_without_config_prints_constructor_arguments(program):
    model = Regressor()
    lines = program("show", save_run("a.ckpt", model)).lines
    assert "Hyperparameters" in lines and "batch_size: 4" in lines
    checkpoint = torch.load("a.ckpt")
    del checkpoint["datamodule_hyper_parameters"]
    torch.save(checkpoint, "a.ckpt")
    assert {"Constructor arguments", "max_epochs: 0"} <= set(program("show", "a.ckpt").lines)


def test_show_untrusted_function_prints_trusted_argument(program):
    model = Regressor()
    model.activation = functools.partial(save_config, "never called")
    assert "trusted=['tests" in program("show", save_run("a.ckpt", model)).out


def test_show_url_reads_run(runs, program):
    fsspec.filesystem("memory").put("runs/base", "/program/base", recursive=True)
    assert "name: base" in program("show", "memory://program/base").lines
    assert [run["run"] for run in program("ls", "memory://program", "--json").json] == ["base"]
    fsspec.filesystem("memory").rm("/program", recursive=True)


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        ["show", "odd/a/last.ckpt"],
        ["show", "odd/a/last.ckpt", "--explain"],
        ["diff", "odd/a/last.ckpt", "odd/b/last.ckpt"],
        ["ls", "odd", "--all"],
    ],
)
def test_commands_markup_and_secrets_are_escaped(program, command, terminal):
    origins = {"note": {"source": MARKUP, "line": 1, "template": MARKUP}}
    config = {"note": MARKUP, MARKUP: "a\nforged line", "password": PASSWORD}
    save_config("odd/a/last.ckpt", config, origins=origins, environment={"command": [MARKUP]})
    save_config("odd/b/last.ckpt", {"note": "plain"})
    result = program(*command, terminal=terminal)
    assert "[bold red]x[/] :smile:" in " ".join(result.lines)
    assert not set("\x1b\x9b\u202e") & set(result.uncoloured if terminal else result.out)
    assert PASSWORD not in result.out + result.err
    assert not any(line.startswith("forged") for line in result.out.splitlines())


@pytest.mark.parametrize(
    "command",
    [
        "show runs/wide --explain",
        "diff runs/base stock/version_0",
        "ls . --all",
        "resolve wide.yaml --explain",
    ],
)
def test_commands_terminal_is_styled_and_pipe_is_plain(runs, program, command):
    styled, piped = (program(*command.split(), terminal=terminal) for terminal in (True, False))
    assert "\x1b[" in styled.out and max(map(len, styled.uncoloured.splitlines())) <= 80
    assert "\x1b" not in piped.out and all(line == line.rstrip() for line in piped.out.splitlines())


MALFORMED_SECTIONS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    *["hardware", "versions", "git", "command", "source", "line"],
                    *["trusted", "obstacles", "monitor", "score", "best", "path"],
                    1,
                    None,
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=8,
)


@given(
    st.dictionaries(
        st.sampled_from(["origins", "environment", "reload", "folder", "warm_start", "recipe"]),
        MALFORMED_SECTIONS,
    ),
    MALFORMED_SECTIONS,
)
@settings(max_examples=60)
def test_commands_malformed_record_prints_output_or_error(program, sections, config):
    save_config("junk/a/last.ckpt", config, **sections)
    save_config("junk/b/last.ckpt", {"a": 1})
    for command in ("show junk/a --explain", "show junk/a --json", "ls junk", "report junk/a junk/b"):
        result = program(*command.split())
        assert result.status == 0 or result.err.startswith(("error: ", "warning: "))
