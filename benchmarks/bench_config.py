"""Load three config files that extend each other: this package, OmegaConf, and libyaml's parse alone."""

import compileall
import itertools
import tempfile
from pathlib import Path

import yaml
from omegaconf import OmegaConf

import lightning_cfg
from benchmarks.measure import measure_best_time, measure_process, print_comparison
from lightning_cfg import explain, load_yaml, update_yaml_scalar

KEYS_PER_SECTION = 10


def write_config_files(directory, key_count):
    """Base, middle and child hold 3:2:1 of the keys. Each overlaps the last; a value in ten is a template."""
    section_count = key_count // KEYS_PER_SECTION // 6
    values = ["1e-3", "128", "true", "adamw", "0.25", "'quoted text'", "null", "[1, 2, 3]", "data/train.txt"]
    paths = []
    for name, first, count in [("base", 0, 3), ("middle", 2, 2), ("child", 3, 1)]:
        lines = [f"extends: {paths[-1].name}"] if paths else ["language: de", "root: runs"]
        for section in range(first * section_count, (first + count) * section_count):
            lines.append(f"section_{section}:")
            lines += [f"  key_{index}: {value}" for index, value in enumerate(values)]
            template = "${root}/${language}/out" if section % 2 else f"${{section_{section}.key_1}}"
            lines.append(f"  {name}_template: {template}")
        paths.append(directory / f"{name}.yaml")
        paths[-1].write_text("\n".join(lines) + "\n")
    return paths


def load_with_omegaconf(paths):
    merged = OmegaConf.merge(*(OmegaConf.load(path, max_yaml_expanded_nodes=None) for path in paths))
    del merged["extends"]
    return OmegaConf.to_container(merged, resolve=True)


def edit_with_omegaconf(path):
    """It loses comments and layout, and its write is neither atomic nor synced."""
    config = OmegaConf.load(path, max_yaml_expanded_nodes=None)
    config.section_0.key_0 = 0.5
    OmegaConf.save(config, path.with_suffix(".edited"))


def parse_files(paths):
    for path in paths:
        for _ in yaml.parse(path.read_bytes(), yaml.CSafeLoader):
            pass


def compare_loading(paths, key_count, repeat):
    assert load_yaml(paths[-1]) == {**load_with_omegaconf(paths), "corpus": "de"}
    peer = {"OmegaConf": measure_best_time(lambda: load_with_omegaconf(paths), max(1, repeat // 5))}
    floor = measure_best_time(lambda: parse_files(paths), repeat)
    print_comparison(
        f"load_yaml, {key_count:,} keys", measure_best_time(lambda: load_yaml(paths[-1]), repeat), peer, floor
    )
    print_comparison(
        f"explain, {key_count:,} keys", measure_best_time(lambda: explain(paths[-1]), repeat), {}, floor
    )
    base, rates = paths[0], itertools.count(1)
    duration = measure_best_time(lambda: update_yaml_scalar(base, "section_0.key_0", next(rates)), repeat)
    peer = {"OmegaConf": measure_best_time(lambda: edit_with_omegaconf(base), max(1, repeat // 5))}
    print_comparison(
        f"update_yaml_scalar, {key_count // 2:,} keys",
        duration,
        peer,
        measure_best_time(lambda: parse_files([base]), repeat),
    )


def measure_script(code):
    return measure_process("-c", code, repeat=5)


def compare_cold_start(paths):
    compileall.compile_dir(Path(lightning_cfg.__file__).parent, quiet=1)  # As installing the package does.
    names = list(map(str, paths))
    script = (
        f"import sys, lightning_cfg as lc; lc.load_yaml({names[-1]!r}); assert 'torch' not in sys.modules"
    )
    peer = (
        f"from omegaconf import OmegaConf as O; O.to_container(O.merge(*map(O.load, {names})), resolve=True)"
    )
    print_comparison(
        "start Python, import and load, 600 keys",
        measure_script(script),
        {"OmegaConf": measure_script(peer)},
        measure_script("import fsspec, yaml"),  # Every path goes through fsspec.
    )


def main():
    with tempfile.TemporaryDirectory() as directory:
        small = write_config_files(Path(directory), 600)
        compare_loading(small, 600, repeat=50)
        compare_cold_start(small)
        compare_loading(write_config_files(Path(directory), 6_000), 6_000, repeat=5)
        compare_loading(write_config_files(Path(directory), 60_000), 60_000, repeat=3)


if __name__ == "__main__":
    main()
