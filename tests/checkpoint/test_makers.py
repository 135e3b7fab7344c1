"""SmolLM2 as each format's own library quantises it, against the same weights in float32.

`KVGROVE_MAKERS_PYTHON` names a Python that has gptqmodel, autoawq and llmcompressor.
"""

import os
import subprocess

import pytest

from tests.support import makers
from tests.support.reference import Reference, agreement, natural_ids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "TORCHDYNAMO_DISABLE": "1"}
WORKERS = {"GPTQMODEL_CPU_WORKERS": "2"}  # It does not start with one.


@pytest.mark.parametrize("name", makers.FORMATS)
def test_a_checkpoint_by_its_makers_library(name, smollm_folder, new_engine, tmp_path):
    python = os.environ["KVGROVE_MAKERS_PYTHON"]
    command = [python, makers.__file__, name, smollm_folder, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=os.environ | OFFLINE | WORKERS, check=True)
    reference = Reference(tmp_path / "floats", natural_ids(smollm_folder, 300))

    found = agreement(new_engine(tmp_path / "packed", backend="native"), reference)

    print(f"{name}: KL {found.kl.mean():.1e}, same top {found.same_top.mean():.2%}")
    assert found.kl.mean() <= 1e-2
    # The library has made a working model. Four bits cost this small one a KL of about 0.4.
    assert agreement(new_engine(smollm_folder), reference).kl.mean() < 1
