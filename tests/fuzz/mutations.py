"""Small random mutations of text and data, biased toward values that a reader treats specially."""

import copy
import math

TEXT_FRAGMENTS = [
    *"[]{}:,-?&*!|>'\"#%@`\\$.=+~_ \t\n\r\0\x85\xa0\u2028\ufeff²٣é😀",
    *["${", "\\${", "${}", "${.}", "${..a}", "${a.${b}}", "${oc.env:", "${language}", "${model}"],
    *["&a ", "*a", "<<: ", "<<: *a", "? ", "- ", ": ", "+: ", "\n  ", "\n---\n", "|\n  ", ">-\n"],
    *["!!set ", "!!int ", "!!float ", "!!binary ", "!!str ", "!!null ", "!!omap ", "! ", "!%ff "],
    *["no", "null", "~", ".nan", "-1", "0", "1e999", "[]", "{}", "[-1]", "[::0]", '["a.b"]', "(", ")", "**"],
    *["9" * 30, "9" * 5000, "0x" + "f" * 3900, "[" * 300, "(" * 1000, "a." * 300, "{99999999999}", "a" * 300],
    *["extends: ", "language", "pretrain_languages", "pool_names", "checkpoint", "class_path", "init_args"],
    *["re:", "class:", " & ", "not ", "${corpus}", "%YAML 1.1\n", '"\\ud800"'],
]  # fmt: skip
SPECIAL_VALUES = [
    *[None, True, False, 0, 1, -1, 3, 2**63, 10**400, 0.5, math.nan, math.inf, b"\xff", 1j],
    *["", "x", ".", "..0", "²", "9" * 5000, "\ud800", "\0", "\x1b[2J[/]", "${a}", "_target_", "0..3"],
    *[[], [None], [0, 0], ["x"], [[]], [{}], {}, {"x": None}, {0: 1}, {None: []}, (), (1, "x"), {1}],
    *["ref", "module", "object", "call", "partial", "function", "tensor", "symbol", "blob", "opaque", "dict"],
    *["float32[99999999,99999999]", "float32[?]", "int8[0] frozen", "torch.nn.Linear", "builtins.tuple"],
]  # fmt: skip


def mutate_text(text, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        line_end = (text + "\n").index("\n", start)
        if rng.random() < 0.5 and (colon := text.find(": ", start)) > 0:
            start, line_end = colon + 2, (text + "\n").index("\n", colon)
        end, replacement = rng.choice(
            [
                (start, rng.choice(TEXT_FRAGMENTS)),
                (start + 1, rng.choice(TEXT_FRAGMENTS)),
                (line_end, rng.choice(TEXT_FRAGMENTS)),
                (start + rng.randrange(12), ""),
                (start, text[other : other + rng.randrange(30)]),
            ]
        )
        text = text[:start] + replacement + text[end:]
    return text


def mutate_data(data, rng):
    """Mutate nested dicts and lists in place, and return them."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (slots := _list_slots(data)):
            break
        (container, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        old, special_value, mutation_kind = (
            container[key],
            copy.deepcopy(rng.choice(SPECIAL_VALUES)),
            rng.randrange(8),
        )
        if mutation_kind == 0:
            del container[key]
        elif mutation_kind == 1:
            container[key] = copy.deepcopy(other[other_key])
        elif mutation_kind == 2 and isinstance(container, dict):
            container[other_key if isinstance(special_value, list | dict | set) else special_value] = (
                container.pop(key)
            )
        elif mutation_kind < 5 and isinstance(old, str):
            container[key] = mutate_text(old, rng)
        elif mutation_kind < 5 and type(old) is int:
            container[key] = old + rng.randint(-3, 3)
        else:
            container[key] = special_value
    return data


def _list_slots(data):
    if not isinstance(data, dict | list):
        return []
    keys = list(data) if isinstance(data, dict) else range(len(data))
    return [slot for key in keys for slot in [(data, key), *_list_slots(data[key])]]
