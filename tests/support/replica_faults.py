"""Makes replicas of `kvgrove fill` die or differ. `environment` puts this into each new process."""

import importlib.abc
import importlib.util
import os
import signal
import sys
from pathlib import Path

KILLS_ONCE, KILLS_ALWAYS = "kills once", "kills always"  # In a row's text.
_FOLDER = "KVGROVE_TEST_FAULTS"
_TARGET = "kvgrove.cluster.fill.replica"


def environment(folder):
    """In `folder`, each replica leaves a file `replica-PID`, and each death a file `died-PID`."""
    Path(folder, "sitecustomize.py").write_text(f"{Path(__file__).read_text()}\nhook()\n")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, _FOLDER: str(folder)}


def hook():
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    """Importing kvgrove in each of Ray's processes would slow its start."""

    def find_spec(self, name, path, target=None):
        if name != _TARGET:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (run(module), _patch(module))
        return spec


def _patch(module):
    folder, fill = Path(os.environ[_FOLDER]), module.run_part

    def faulty_fill(engine, task, records, calibration):
        (folder / f"replica-{os.getpid()}").touch()
        print("Stray output of a replica.", flush=True)
        for record, row in zip(records, fill(engine, task, records, calibration), strict=True):
            text = " ".join(record.values())
            if KILLS_ALWAYS in text or (KILLS_ONCE in text and not (folder / "once").exists()):
                if KILLS_ONCE in text:
                    (folder / "once").touch()
                (folder / f"died-{os.getpid()}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield row

    module.run_part = faulty_fill
