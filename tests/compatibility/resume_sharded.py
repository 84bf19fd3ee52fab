"""Resume the sharded run in the working directory on two ranks, and write the result to `resumed.json`."""

import json
from pathlib import Path

from tests.compatibility.scenarios import fit_sharded, summarize_fit

if __name__ == "__main__":
    trainer = fit_sharded(resume=True, strict=True)
    summary = summarize_fit(trainer)
    if trainer.is_global_zero:
        Path("resumed.json").write_text(json.dumps(summary))
