import json

import pytest
from msgspec.structs import replace

from jan_api.conversation import Media, OutputFormat, Reasoning, Text, ToolCall, ToolChoice
from jan_api.errors import ContextOverflow, GatewayError, TurnsExhausted
from jan_api.events import Finish, Start, Usage
from jan_api.tools import runner
from jan_api.tools.loop import read_max_turns
from tests.support.waiting import wait_until
from tests.tools.rig import Run, run_tools, turn, use


@pytest.mark.parametrize(
    ("value", "turns"),
    [(None, 8), (0, 1), (3, 3), (21, 20), (10**30, 20), (-1, 8), (2.5, 8), ("3", 8), (True, 8)],
)
def test_max_turns_is_read_as_jan_reads_it(value, turns):
    assert read_max_turns(value) == turns


def test_a_live_stream_is_one_message_with_every_turns_words_and_no_call(toolbox):
    thought = Reasoning("Add them.", "sig", "anthropic")
    run = Run(
        toolbox, turn(thought, "Let me see.", use("add", a=2, b=3)), turn("It is 5."), live=True
    ).finish()
    assert [type(event) for event in run.events if isinstance(event, Start | Finish)] == [Start, Finish]
    assert run.reply.blocks == [thought, Text("Let me see."), Text("\n\nIt is 5.")]
    assert run.reply.finish.reason == "end"
    assert run.reply.finish.usage == Usage(20, 4)
    (report,) = run.reply.finish.extension["jan_tool_calls"]
    assert report.pop("duration_ms") > 0
    assert report == {"server": "test", "tool": "add", "outcome": "ok"}


@pytest.mark.parametrize("fields", [{"live": False}, {"live": True, "output_format": OutputFormat()}])
def test_a_plain_or_json_answer_has_the_last_turn_alone(toolbox, fields):
    run = Run(toolbox, turn("Let me see.", use("add", a=2, b=3)), turn("{}"), **fields).finish()
    assert run.reply.blocks == [Text("{}")]


def test_each_turn_extends_the_last_and_keeps_reasoning_tools_and_sampling(toolbox):
    thought = Reasoning("Hm.", "sig", "anthropic")
    turns = [turn(thought, use("echo", text="a")), turn(use("echo", text="b"))]
    run = Run(toolbox, *turns, sampling={"temperature": 0.1}, max_tokens=50).finish()
    first, second, third = run.prompts
    assert [message.role for message in third.messages] == ["user", "assistant", "tool", "assistant", "tool"]
    assert (third.messages[:1], third.messages[:3]) == (first.messages, second.messages)
    assert third.messages[1].blocks[0] == thought
    assert third.tools is first.tools
    assert (third.sampling, third.max_tokens) == ({"temperature": 0.1}, 50)


def test_start_goes_out_with_the_first_output_even_if_that_is_a_call(toolbox):
    assert next(filter(None, Run(toolbox, turn(use("echo", text="a")), live=True).batches)) == [Start()]

    def dies_after_its_preamble():
        yield [Start()]
        raise GatewayError(502, "Gone.")

    with pytest.raises(GatewayError):
        next(filter(None, Run(toolbox, dies_after_its_preamble(), live=True).batches))


def test_it_ticks_while_tools_run_and_closing_it_cancels_them(toolbox, server, monkeypatch):
    monkeypatch.setattr(runner, "TICK_SECONDS", 0.05)
    run = Run(toolbox, turn(use("sleep", seconds=60)), live=True)
    assert [next(filter(None, run.batches)), next(run.batches), next(run.batches)] == [[Start()], None, None]
    wait_until(lambda: server.journal)
    run.batches.close()
    wait_until(lambda: "cancelled slept" in server.journal)
    assert run.outcomes == ["cancelled"]


def test_calls_run_at_once_and_results_keep_their_order(toolbox):
    run = run_tools(toolbox, *(use("meet", count=8, text=str(number)) for number in range(8)))
    assert run.texts == list("01234567")
    assert [result.call_id for result in run.results] == [f"call_{number}" for number in range(8)]


def test_many_loops_with_more_calls_than_threads_never_mix_results(toolbox):
    texts = [[f"{run}.{call}" for call in range(4)] for run in range(50)]
    runs = [Run(toolbox, turn(*(use("sleep", seconds=0.2, text=text) for text in own))) for own in texts]
    assert [finished.result(60).texts for finished in [run.in_background() for run in runs]] == texts


def test_errors_images_structure_and_floods_reach_the_model(toolbox):
    calls = [
        use("fail", text="no disk"),
        use("fail"),
        use("picture"),
        use("weather"),
        use("flood", size=50_000),
    ]
    run = run_tools(toolbox, *calls)
    assert run.texts[:4] == ["ERROR: no disk", "ERROR", "A pixel.", '{"celsius":21,"sky":"clear"}']
    assert isinstance(run.results[2].content[1], Media)
    assert run.texts[4] == "x" * 40_000 + "\n[Output cut: the first 40,000 of 50,000 characters]"
    assert [result.is_error for result in run.results] == [True, True, False, False, False]
    assert run.outcomes == ["error", "error", "ok", "ok", "ok"]


@pytest.mark.parametrize(
    "arguments",
    ['{"text": "a', "[]", "null", '{"text": "a", "b": ' + "[" * 300 + "]" * 300 + "}", "[" * 100_000],
)
def test_bad_arguments_are_never_run(toolbox, server, arguments):
    run = run_tools(toolbox, ToolCall("", "echo", arguments), use("echo", text="fine"))
    assert run.texts[0].startswith("ERROR: Tool call 'echo' was not run")
    assert (run.outcomes, server.journal) == (["invalid", "ok"], ["echo fine"])


def test_no_arguments_mean_an_empty_object_unless_the_turn_was_cut_off(toolbox):
    assert run_tools(toolbox, ToolCall("", "weather", "")).outcomes == ["ok"]
    run = Run(toolbox, turn(use("weather"), ToolCall("", "weather", ""), reason="length")).finish()
    assert run.outcomes == ["invalid", "invalid"]
    assert "cut off" in run.texts[1]


def test_an_unknown_name_reaches_the_client_but_not_the_record(toolbox):
    run = run_tools(toolbox, use("made_up"))
    assert run.texts == ["ERROR: There is no tool named 'made_up'"]
    assert run.reply.finish.extension["jan_tool_calls"][0]["tool"] == "made_up"
    assert (run.call.tool_runs[0].tool, run.outcomes) == ("", ["unknown"])


def test_a_denied_tool_is_neither_offered_nor_run(toolbox, server):
    toolbox.reconfigure(replace(toolbox.settings, deny=["test/ec*"]))
    run = run_tools(toolbox, use("echo", text="a"))
    assert "echo" not in [tool.name for tool in run.prompts[0].tools] + toolbox.status()[0]["tools"]
    assert (run.texts, run.outcomes) == (["ERROR: Tool 'echo' is not allowed"], ["denied"])
    assert server.journal == []


def test_a_new_deny_holds_for_a_loop_that_is_under_way(toolbox, server):
    run = Run(toolbox, turn(use("echo", text="a")))
    next(run.batches)
    toolbox.reconfigure(replace(toolbox.settings, deny=["echo"]))
    assert (run.finish().outcomes, server.journal) == (["denied"], [])


def test_nothing_runs_on_the_last_turn(toolbox, server):
    run = Run(toolbox, turn(use("echo", text="a")), turn(use("echo", text="b")), max_turns=2)
    with pytest.raises(TurnsExhausted) as caught:
        run.finish()
    last = caught.value.last_response
    assert json.loads(last.blocks[0].arguments) == {"text": "b"}
    assert (last.finish.usage, server.journal) == (Usage(20, 4), ["echo a"])


def test_calls_in_a_refused_turn_are_not_run(toolbox, server):
    run = Run(toolbox, turn(use("echo", text="a"), reason="refusal")).finish()
    assert (run.reply.finish.reason, run.reply.blocks, server.journal) == ("refusal", [], [])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (GatewayError(503, "Draining.", retry_after=1), 502),
        (GatewayError(429, "Slow down.", retry_after=9), 429),
        (ContextOverflow(9, 8), 400),
        (KeyError("bug"), 500),
    ],
)
def test_an_error_after_a_tool_has_run_forbids_a_retry(toolbox, error, status):
    with pytest.raises(GatewayError) as caught:
        Run(toolbox, turn(use("echo", text="a")), error).finish()
    assert (caught.value.status, caught.value.should_retry, caught.value.retry_after) == (status, False, None)
    assert getattr(error, "should_retry", None) is None


def test_an_error_before_any_tool_has_run_stays_as_it_is(toolbox):
    error = GatewayError(503, "Draining.")
    with pytest.raises(GatewayError) as caught:
        Run(toolbox, turn(use("made_up")), error).finish()
    assert caught.value is error


def test_a_demand_for_a_call_holds_for_one_turn_and_none_offers_nothing(toolbox, server):
    run = Run(toolbox, turn(use("add", a=1, b=1)), tool_choice=ToolChoice("required")).finish()
    assert [prompt.tool_choice.mode for prompt in run.prompts] == ["required", "auto"]
    run = Run(toolbox, turn(use("echo", text="a")), tool_choice=ToolChoice("none")).finish()
    assert (run.prompts[0].tools, server.journal) == ((), [])


@pytest.mark.parametrize("choice", [ToolChoice("named", "echo"), ToolChoice("required")])
def test_a_demand_that_cannot_be_met_is_refused(toolbox, choice):
    toolbox.reconfigure(replace(toolbox.settings, deny=[choice.name or "*"]))
    run = Run(toolbox, tool_choice=choice)
    with pytest.raises(GatewayError, match="`tool_choice` demands a tool") as raised:
        run.finish()
    assert (raised.value.status, run.prompts) == (400, [])
