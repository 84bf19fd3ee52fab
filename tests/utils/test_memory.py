from pathlib import Path

import pytest

from lightning_cfg.utils import memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 500\ninactive_file 200",
            },
        ),
        (
            "5:cpu:/\n4:memory:/docker/unmounted",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_inactive_file 200",
            },
        ),
    ],
)
def test_get_available_memory_under_cgroup_limit_returns_headroom(monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", Path("membership"))
    monkeypatch.setattr(memory, "_CGROUP_ROOT", Path())
    assert memory.get_available_memory() == 500
