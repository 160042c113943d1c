"""schemathesis makes requests, valid and not, from the gateway's own /openapi.json."""

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from scripts.benchmark.prompts import MODEL
from scripts.benchmark.rig import KEY, with_key

CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def gateway(run, rig):
    """Any model name leads to the upstream, so that requests get further than a 404."""
    started = run(rig.start_ours(f'[aliases]\n"*" = "{MODEL}"\n')).service
    yield started
    started.finish()


@pytest.fixture
def session():
    with requests.Session() as opened:
        opened.trust_env = False
        yield opened


def test_every_operation_answers_as_it_is_described(gateway, session):
    schema = schemathesis.openapi.from_dict(gateway.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 10

    for operation in operations:

        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
        @settings(max_examples=settings().max_examples // 4, suppress_health_check=list(HealthCheck))
        def answers_as_described(case):
            response = case.call(base_url=gateway.url, headers=with_key(KEY), session=session, timeout=30)
            assert response.status_code != 500, response.text
            case.validate_response(response, checks=CHECKS)

        answers_as_described()
