"""The queue's rules, in simulations."""

import random
from collections import Counter
from statistics import mean

import pytest

from jan_api.routing.scheduler import Capacity
from tests.routing.simulation import Box, Simulation

NEVER = float("inf")


def two_boxes(second_slots=2, second_speed=20_000):
    return Simulation(a=Box(Capacity(2)), b=Box(Capacity(second_slots), second_speed))


def team(simulation, key=None, **options):
    simulation.batch(key or "batch", 150, 24)
    for number in range(6):
        simulation.converse(key or f"agent{number}", 8, **options)
    return simulation.run()


@pytest.mark.parametrize("boxes", [(), (4,), (1, 4000)])
def test_agents_stay_warm_and_wait_little_beside_a_batch(boxes):
    done = team(two_boxes(*boxes))
    moves = sum(len({it.box for it in done.served[f"agent{number}"]}) - 1 for number in range(6))
    assert moves <= 3
    assert mean(done.waits("agent", 1)) < mean(done.waits("batch")) / 4


def test_with_one_key_for_everyone_conversations_go_first():
    done = team(two_boxes(), "all")
    assert mean(done.waits("all", 1)) < mean(it.wait for it in done.served["all"] if not it.turn) / 4


def test_keys_that_all_have_calls_waiting_get_equal_time_whatever_their_calls():
    simulation = two_boxes()
    simulation.batch("many", 600, 50, seconds=0.1)
    simulation.batch("long", 60, 8, seconds=1.0)
    served = simulation.run().served
    had = [sum(it.ended - it.started for it in served[key] if it.ended < 20) for key in ("many", "long")]
    assert 0.8 < had[0] / had[1] < 1.25


def test_a_person_waits_for_one_call_and_not_for_the_batch():
    simulation = two_boxes()
    simulation.batch("batch", 400, 400, seconds=2)
    simulation.later(5, lambda: simulation.converse("person", 1, tokens=100))
    assert max(simulation.run().waits("person")) < 2.1


def test_a_first_turn_is_not_starved_by_its_own_keys_conversations():
    simulation = Simulation(a=Box(Capacity(1)))
    for _ in range(4):
        simulation.converse("key", 150, tokens=500, pause=0)
    simulation.later(5, lambda: simulation.call("key", [("new", 10)], turn=-1))
    (first,) = (it for it in simulation.run().served["key"] if it.turn == -1)
    assert 5 < first.wait < 32


def test_calls_that_only_share_an_opening_are_spread():
    simulation = two_boxes()
    simulation.batch("batch", 40, 4)
    assert Counter(it.box for it in simulation.run().served["batch"]) == {"a": 20, "b": 20}


@pytest.mark.parametrize(("tokens", "box"), [(100_000, "a"), (1000, "b")])
@pytest.mark.parametrize("streams", [True, False])
def test_a_conversation_waits_for_its_member_unless_reading_afresh_is_quicker(tokens, box, streams):
    simulation = Simulation(a=Box(Capacity(1)), b=Box(Capacity(1)))
    simulation.streams = streams
    simulation.converse("agent", 2, tokens=tokens, pause=0.1)
    simulation.later(
        tokens / 20_000 + 0.25, lambda: simulation.call("other", [("x", 10)], seconds=2, on={"a": 0})
    )
    assert [it.box for it in simulation.run().served["agent"]] == ["a", box]


def test_a_conversation_does_not_wait_out_a_long_answer_beside_an_idle_box():
    simulation = Simulation(a=Box(Capacity(1)), b=Box(Capacity(1)))
    simulation.converse("agent", 2, tokens=20_000, pause=0.1)
    simulation.later(1.25, lambda: simulation.call("other", [("x", 10)], seconds=600, on={"a": 0}))
    assert simulation.run().served["agent"][1].wait < 2.2


def test_subagents_that_fork_a_conversation_use_both_boxes():
    simulation, parent = two_boxes(), [("parent", 12_000)]

    def fork():
        for number in range(8):
            simulation.converse("agent", 4, opening=[*parent, (number, 300)], seconds=1)

    simulation.call("agent", parent, then=fork)
    assert min(Counter(it.box for it in simulation.run().served["agent"]).values()) >= 12


@pytest.mark.parametrize(("after", "box", "wait"), [(NEVER, "a", 5), (2, "b", 2)])
def test_a_later_member_serves_only_after_the_wait_that_it_was_given(after, box, wait):
    simulation = Simulation(a=Box(Capacity(1)), b=Box(Capacity()))
    for key in ("first", "second"):
        simulation.call(key, [(key, 1)], seconds=5, on={"a": 0, "b": after})
    (second,) = simulation.run().served["second"]
    assert (second.box, second.wait) == (box, pytest.approx(wait, abs=0.03))


def test_prompts_that_would_overfill_a_shared_context_take_turns_and_none_starves():
    simulation = Simulation(a=Box(Capacity(4, context=8192)))
    simulation.batch("small", 300, 3)
    for key in ("large1", "large2"):
        simulation.later(1, lambda key=key: simulation.call(key, [(key, 5000)]))
    assert max(simulation.run().waits("large")) < 2


def test_a_call_that_was_crowded_out_gets_the_member_to_itself():
    simulation = Simulation(a=Box(Capacity(4)))
    simulation.batch("small", 300, 3)
    simulation.later(1, lambda: simulation.call("large", [("large", 10)], alone_on="a"))
    served = simulation.run().served
    (large,) = served["large"]
    assert large.wait < 2
    assert not [it for it in served["small"] if it.started < large.ended and it.ended > large.started]


@pytest.mark.parametrize("seed", range(30))
def test_no_slot_is_idle_or_leaked_whatever_is_cancelled(seed):
    dice = random.Random(seed)
    simulation = Simulation(**{name: Box(Capacity(dice.choice([1, 2, 4]))) for name in "abc"})
    scheduler, cancelled = simulation.scheduler, []

    def arrive(number):
        on = {name: dice.choice([0, 0, 1]) for name in dice.sample("abc", dice.randint(1, 3))}
        ticket = simulation.call(dice.choice("xyz"), [(number, 50)], seconds=dice.expovariate(2), on=on)
        if dice.random() < 0.3:
            simulation.later(dice.random(), lambda: leave(ticket))

    def leave(ticket):
        if ticket in scheduler.waiting:
            cancelled.append(scheduler.finish(ticket, simulation.now))

    def no_idle_slot():
        for ticket in scheduler.waiting:
            for option in ticket.options:
                is_full = len(simulation.boxes[option.member].running) == option.capacity.slots
                assert is_full or simulation.now - ticket.arrived < option.after

    for number in range(80):
        simulation.later(dice.uniform(0, 4), lambda number=number: arrive(number))
    served = simulation.run(no_idle_slot).served
    assert (sum(map(len, served.values())) + len(cancelled), scheduler.loads()) == (80, {})


def test_a_key_whose_calls_run_long_does_not_gather_every_slot():
    simulation = Simulation(a=Box(Capacity(4)))
    for number in range(4):
        simulation.later(
            10 + 40 * number, lambda number=number: simulation.call("long", [(number, 1)], seconds=300)
        )
    simulation.batch("chatty", 2000, 8)
    assert max(simulation.run().waits("chatty")) < 5


def test_small_prompts_go_past_a_large_one_if_that_does_not_delay_it():
    simulation = Simulation(a=Box(Capacity(4, context=8192)))
    simulation.call("agent", [("first", 5000)], seconds=100)
    simulation.call("agent", [("second", 5000)])
    simulation.later(10, lambda: simulation.batch("agent", 3, 1, shots=10))
    *small, first, second = simulation.run().served["agent"]
    assert max(it.wait for it in small) < 1
    assert second.started == first.ended


def test_a_conversation_that_waits_for_its_own_member_keeps_no_other_idle():
    simulation = Simulation(a=Box(Capacity(1), 100), b=Box(Capacity(4, context=8192), 100))
    simulation.converse("agent", 2, tokens=6000, pause=0.1)
    simulation.later(60.25, lambda: simulation.call("other", [("x", 10)], seconds=20, on={"a": 0}))
    simulation.later(55, lambda: simulation.call("other", [("y", 1000)], seconds=60, on={"b": 0}))
    simulation.later(70, lambda: simulation.call("agent", [("z", 1000)], turn=-1, on={"a": NEVER, "b": 0}))
    (small,) = (it for it in simulation.run().served["agent"] if it.turn == -1)
    assert small.started == small.arrived
