"""Short forms of `scripts/bench endurance`. Only the long forms are held to times."""

import pytest

from scripts.benchmark.endurance import bulk, crowd, idlers, mishaps, sharing, storm
from scripts.benchmark.endurance.limits import run_apart

pytestmark = pytest.mark.real


def missed(findings):
    assert findings
    return [finding for finding in findings if not finding.is_met and not finding.is_timing]


def test_a_full_house_of_streams_is_served_and_further_calls_are_refused(run, rig):
    assert missed(run(crowd.run(rig, seconds=1))) == []


def test_clients_that_do_nothing_are_shed(run, rig):
    assert missed(run(idlers.run(rig))) == []


def test_a_storm_of_faults_gives_right_answers_or_errors_and_leaks_nothing(run, rig):
    assert missed(run(storm.run(rig, requests=3000))) == []


@pytest.mark.parametrize(
    "scenario", [*bulk.SCENARIOS, *mishaps.SCENARIOS, *sharing.SCENARIOS], ids=lambda it: it.__name__
)
def test_the_gateway_stays_up_under_a_cap_on_memory(run, scenario):
    assert missed(run(run_apart([scenario]))) == []
