"""The results folder. It is rewritten after every run, so a cut benchmark keeps what it has."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.peers.summary import summarize
from benchmarks.peers.table import report


class Results:
    """`results.json`, `results.md` and `results.png`. An existing folder gains more rounds."""

    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        self.folder = folder
        self.data = {"setup": setup, "versions": {}, "limits": None, "work": {}, "runs": []}
        path = folder / "results.json"
        if path.exists():
            try:
                self.data = json.loads(path.read_bytes())
                other = [key for key in setup if self.data["setup"][key] != setup[key]]
            except (ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"{path} holds no results. Choose another --out.") from error
            if other:
                raise SystemExit(f"{path} differs in {', '.join(other)}. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)

    def next_round(self) -> int:
        return 1 + max((run["round"] for run in self.data["runs"]), default=0)

    def add_limits(self, limits: dict[str, float] | None) -> None:
        """Keep the highest seen: noise only ever lowers a measured limit."""
        if limits:
            before = self.data["limits"] or limits
            self.data["limits"] = {key: max(limits[key], before[key]) for key in limits}

    def add(self, run: dict[str, Any]) -> None:
        self.data["runs"].append(run)
        self.save()

    def save(self) -> None:
        self.data["summary"] = summarize(self.data)
        partial = self.folder / "results.partial"
        partial.write_text(json.dumps(self.data))
        partial.replace(self.folder / "results.json")
        (self.folder / "results.md").write_text(report(self.data))

    def draw(self) -> None:
        if not find_spec("matplotlib"):
            print("No chart: `pip install matplotlib`, then use --rounds 0.", file=sys.stderr)
        elif self.data["summary"]:
            from benchmarks.peers.chart import draw

            draw(self.data, self.folder / "results.png")
