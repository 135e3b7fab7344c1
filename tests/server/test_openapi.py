"""Schemathesis sends what the OpenAPI spec allows, and what it does not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

import kvgrove
from tests.support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*options have only")  # The model is random.


@pytest.fixture(scope="module")
def fuzzed(tiny_folder):
    # A short context bounds the work of a request that sets no limit.
    with kvgrove.load(tiny_folder, threads=1, context_size=48) as engine, serving(engine) as served:
        yield served


@pytest.mark.parametrize("examples", [8, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", list(GenerationMode))
def test_no_request_gets_a_server_error(fuzzed, mode, examples):
    spec = fuzzed.http.get("/openapi.json").json()
    if mode is GenerationMode.POSITIVE:  # A random name would end most requests at once.
        for shape in spec["components"]["schemas"].values():
            shape.get("properties", {}).pop("model", None)
    statuses = []

    for operation in schemathesis.openapi.from_dict(spec).get_all_operations():
        if mode is GenerationMode.NEGATIVE and operation.ok().method != "post":
            continue  # Nothing about these can be of a wrong type.

        @given(operation.ok().as_strategy(generation_mode=mode))
        @settings(
            max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
        )
        def send(case):
            response = case.call(base_url=fuzzed.url)
            statuses.append(response.status_code)
            assert response.status_code < 500, case.body
            assert "server_error" not in response.text, (
                case.body
            )  # A stream's status is sent early.

        send()

    assert (200 if mode is GenerationMode.POSITIVE else 400) in statuses
