"""A variant is served from flags just as Python runs it."""

import httpx
import numpy as np
import pytest

from kvgrove.cli import main
from tests.calls.test_steering import random_steering, write_control_vector
from tests.models.test_adapters import adapt
from tests.support.checks import assert_same_bits
from tests.support.server import server_process
from tests.support.tiny import random_ids


def test_serve_gives_the_answers_of_the_same_variant_in_python(engine, tiny_folder, tmp_path):
    adapt(tiny_folder, tmp_path / "lora")
    vectors = {"direction.1": random_steering(engine, [2])[2]}
    steer = f"{write_control_vector(tmp_path / 'v.gguf', vectors)}:0.5"
    variant = engine.variant(layers=[0, 1, 1, 0], adapter=tmp_path / "lora", steer=steer)
    flags = ["--layers", "0-1, 1,0", "--adapter", tmp_path / "lora", "--steer", steer]
    request = {"prompt": random_ids(40), "max_tokens": 20, "temperature": 0, "ignore_eos": True}

    with (
        server_process("-m", tiny_folder, "--threads", 1, *flags) as (_, url),
        httpx.Client(trust_env=False, timeout=120) as http,
    ):
        url = httpx.URL(url).copy_with(raw_path=b"/v1/completions", fragment=None)
        [served] = http.post(url, json=request | {"logprobs": 0}).json()["choices"]

    expected = variant.generate(**request)
    assert served["text"] == expected.text != engine.generate(**request).text
    assert_same_bits(
        np.float32(served["logprobs"]["token_logprobs"]), np.float32(expected.logprobs)
    )


@pytest.mark.parametrize("layers", ["1-0", "0,,1", "0:2", "0-99999999", "0-2"])
def test_bad_layers_are_refused(tiny_folder, capsys, layers):
    assert main(["generate", "Hi", "-m", str(tiny_folder), "--layers", layers]) == 2
    assert "layers" in capsys.readouterr().err
