"""What an episode does with tools and environments, under a stand-in for the model."""

import asyncio
import random
import subprocess
import threading
from collections import Counter
from random import randrange

import httpx
import networkx
import numpy as np
import psutil
import pytest
from scipy import stats

from lit_reason.errors import UserError
from lit_reason.evaluation.replay import Replay
from lit_reason.grading.prompt_format import PromptEncoder, PromptFormat
from lit_reason.llm import LLM
from lit_reason.records import Chat, Problem, Prompt
from lit_reason.sampling.server import ServerSampler
from lit_reason.settings import EvalProtocol, Limits, PolicySettings
from lit_reason.step.episodes.dialogue import Dialogue, schemas
from lit_reason.step.episodes.workers import close_tools, keeping_tools
from lit_reason.step.replies import ReplyReader
from lit_reason.tasks.choosing import make_task
from lit_reason.tasks.tool_use import ToolUse
from tests.episodes.world import TOOLS, Careful, ShortPourer, Stub, Tank, call, double, leave, stall, trl_template
from tests.faulty_server import FaultyServer
from tests.processes import wait_until
from tests.tiny import byte_tokenizer


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    close_tools()
    wait_until(lambda: not any(each.name == "lit-reason-tool" for each in threading.enumerate()), 10)


def llm_of(sampler, limit=9999):
    return LLM.open(PolicySettings("m"), PromptFormat(), sampler, Limits(limit))


def play(sampler, task, *problems, size=1, limit=9999):
    llm = llm_of(sampler, limit)
    prompts = [Prompt((each,), seed) for seed, each in enumerate(problems or [Problem("Double 21.", "42")])]
    return llm.collector(task).collect(prompts, size, llm.limit_for, llm.sampling(EvalProtocol()))


def saying(*turns):
    return Stub(lambda messages: turns[sum(each["role"] == "assistant" for each in messages)])


def results(group):
    return [each["content"] for each in group.rollouts[0].episode.messages if each["role"] == "tool"]


def test_the_model_gets_each_result_and_only_its_own_tokens_count():
    turns = [f"<think>Both.</think>{call('double', number=21)}{call('halve', number=5)}", "42"]
    [group] = play(sampler := saying(*turns), make_task("number", tools=TOOLS))
    _, said, first, second = sampler.chats[1]
    assert (said["reasoning_content"], first["content"], second["content"]) == ("Both.", "42", "2.5")
    assert [each["id"] for each in said["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert group.correct.all() and group.lengths.tolist() == [len(turns[0]) + 2]
    assert group.rollouts[0].episode.counts == {"turns": 2, "tool_calls": 2, "tool_errors": 0, "tool_outages": 0}
    assert group.rollouts[0].episode.prompt_length == 210 + 220
    assert group.texts[0][0].endswith("<tool_response>\n2.5\n</tool_response>\n42")


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{call('double', number=1)}</think>42",
        'You could send {"name": "double", "arguments": {"number": 1}} and get 42',
        '<tool_call>{"name": "double", "arguments": {"number": </tool_call> 42',
    ],
)
def test_a_call_that_is_thought_of_quoted_or_broken_is_not_run(text):
    [group] = play(saying(text), make_task("number", tools=TOOLS))
    assert group.rollouts[0].stopped and results(group) == []


def test_a_failed_call_is_told_to_the_model_and_counted():
    text_arguments = '<tool_call>{"name": "double", "arguments": "print(1)"}</tool_call>'
    calls = [call("double", figure=1), call("leave", number=3), call("get_reward"), call("_connection"), text_arguments]
    [group] = play(saying("".join(calls), "42"), make_task("number", tools=[double, leave], environment=Tank))
    told = ["unexpected keyword argument 'figure'", "'3'", "no tool get_reward", "no tool _connection", "JSON object"]
    assert all(words in each for words, each in zip(told, results(group), strict=True))
    assert group.rollouts[0].episode.counts == {"turns": 2, "tool_calls": 5, "tool_errors": 5, "tool_outages": 0}


def test_a_call_that_hangs_is_ended_with_its_process_and_the_episode_goes_on(tmp_path):
    turns = call("stall", path=str(tmp_path / "id")), call("double", number=21), "42"
    [group] = play(saying(*turns), make_task({"name": "number", "timeout": 1}, tools=[stall, double]))
    assert results(group) == ["{'error': 'no result within 1 seconds'}", "42"]
    assert group.correct.all() and group.rollouts[0].episode.counts["tool_outages"] == 1
    assert not psutil.pid_exists(int((tmp_path / "id").read_text()))


@pytest.mark.parametrize(("status", "outages"), [(429, 1), (503, 1), (404, 0)])
def test_a_service_that_is_overloaded_or_failing_is_an_outage(status, outages):
    def fetch() -> str:
        """Fetch a page."""
        return httpx.Response(status, request=httpx.Request("GET", "http://localhost")).raise_for_status().text

    [group] = play(saying(call("fetch"), "42"), make_task("number", tools=[fetch]))
    assert group.rollouts[0].episode.counts["tool_outages"] == outages


def test_a_process_that_a_tool_keeps_lives_until_the_whole_command_ends():
    started = []

    def start() -> None:
        """Start a service."""
        started.append(subprocess.Popen(["sleep", "600"]))

    with keeping_tools():
        with keeping_tools():
            play(saying(call("start"), "42"), make_task("number", tools=[start]))
        assert started[0].poll() is None
    assert started[0].poll() is not None


def test_a_slow_tool_holds_up_no_other_episode():
    released = threading.Event()

    def wait() -> bool:
        """Wait for the other episode."""
        return released.wait(30)

    def reply(messages):
        if messages[0]["content"] == "slow":
            return "42" if messages[1:] else call("wait")
        if len(messages) == 7:
            released.set()
        return "42" if released.is_set() else call("double", number=1)

    slow, quick = play(
        Stub(reply), make_task("number", tools=[wait, double]), Problem("slow", "42"), Problem("q", "42")
    )
    assert (results(slow), results(quick)) == (["True"], ["2"] * 3)


@pytest.mark.parametrize(("limit", "max_turns", "turns", "calls"), [(9999, 3, 3, 3), (150, None, 3, 2)])
def test_an_episode_that_meets_a_limit_is_cut_off_and_wrong(limit, max_turns, turns, calls):
    again = call("double", number=21)  # 70 characters
    [group] = play(Stub(lambda _: again), make_task("number", tools=TOOLS, max_turns=max_turns), limit=limit)
    [rollout] = group.rollouts
    assert (len(rollout.episode.turns), len(results(group)), group.lengths[0]) == (turns, calls, min(limit, 210))
    assert not rollout.stopped and not group.correct.any()


@pytest.mark.parametrize("task", ["math", lambda completions, **_: [1.0] * len(completions)])
@pytest.mark.parametrize(
    ("ending", "max_turns", "right"),
    [(call("double", number=21), 1, False), (" But let me see." * 9, None, False), ("", 1, True)],
)
def test_an_answer_in_an_episode_that_was_cut_off_does_not_count(task, ending, max_turns, right):
    sampler = saying(f"<think>Easy.</think>Answer1: \\boxed{{42}}{ending}")
    llm = llm_of(sampler, 150)
    collector = llm.collector(make_task(task, tools=TOOLS, max_turns=max_turns))
    how = llm.limit_for, llm.sampling(EvalProtocol()), False, None, lambda _: None
    [(_, replies)] = collector.replies([(0, Prompt((Problem("Double 21.", "42"),), 0))], 1, *how)
    assert [next(collector.grade([replies], drafts)).correct.item() for drafts in (False, True)] == [right] * 2


FROZEN = stats.norm()  # before any episode


@pytest.mark.parametrize("is_async", [False, True])
def test_resets_that_overlap_draw_the_same_task_for_a_group_and_for_both_models(is_async):
    def draw():
        others = stats.norm.rvs(), FROZEN.rvs(), np.random.ranf(), networkx.gnp_random_graph(6, 0.5).edges
        return f"{others} {random.random()} {randrange(10**9)} {np.random.randint(10**9)} "

    class Slow:
        together = threading.Barrier(4)

        def __init__(self):
            draw()

        def reset(self):
            first = draw()
            self.together.wait(30)
            return first + draw()

        def roll(self) -> str:
            """Roll the dice."""
            return draw()

    class Waiting(Slow):
        together = asyncio.Barrier(4)

        async def reset(self):
            first = draw()
            await self.together.wait()
            return first + draw()

    def expected(seed):
        plain, numeric = random.Random(seed), np.random.RandomState(seed)
        text = ""
        for _ in range(2):
            graph = networkx.gnp_random_graph(6, 0.5, seed=plain)
            others = *stats.norm.rvs(size=2, random_state=numeric), numeric.random_sample(), graph.edges
            text += f"{others} {plain.random()} {plain.randrange(10**9)} {numeric.randint(10**9)} "
        return text

    task = make_task("number", environment=Waiting if is_async else Slow)
    rolls = []
    for _ in range(2):
        groups = play(saying(call("roll"), "42"), task, *[Problem("Go.", "42")] * 2, size=2)
        episodes = [each.episode for group in groups for each in group.rollouts]
        assert [each.observation for each in episodes] == [expected(seed) for seed in (0, 0, 1, 1)]
        rolls.append([each.turns[0].results[0]["content"] for each in episodes])
    assert rolls[0] == rolls[1] and len(set(rolls[0])) == 4


def test_an_environment_sets_and_scores_the_task_and_is_made_once():
    Tank.made = 0
    task = make_task({"environment": Tank, "concurrency": 3})
    groups, again = (play(ShortPourer(), task, *[Problem("Hi. ", "")] * 8, size=2) for _ in range(2))
    told = [[each.episode.observation for each in group.rollouts] for group in groups]
    assert told == [[each.rollouts[0].episode.observation] * 2 for each in again]
    assert len({each[0] for each in told}) == 3
    assert [group.correct.all() for group in groups] == [each[0] != "Fill it to 3." for each in told]
    assert Tank.made == 3


@pytest.mark.parametrize(("ending", "limit"), [("", 9999), ("<think>Done.</think>", 9999), ("<think>On and on", 70)])
def test_the_environment_alone_decides_however_the_episode_ends(ending, limit):
    problems = [Problem("Go.", "", row={"mark": mark}) for mark in (2, 3)]
    groups = play(saying(call("pour", litres=2), ending), make_task("math", environment=Tank), *problems, limit=limit)
    assert [(group.correct.item(), group.scores.item()) for group in groups] == [(True, 1), (False, 0)]
    assert groups[0].well_formed.item() == (limit > 70)


def test_a_reward_function_gets_the_episode_and_the_environment_and_adds_to_its_reward():
    def reward(prompts, completions, environments, **_):
        assert prompts[0] == [{"role": "user", "content": f"Hi. Fill it to {environments[0].mark}."}]
        assert [each["role"] for each in completions[0]] == ["assistant", "tool", "assistant"]
        return [10.0 * each.level for each in environments]

    groups = play(ShortPourer(), make_task(reward, environment=Tank), *[Problem("Hi. ", "")] * 8)
    found = {each.rollouts[0].episode.observation[-2]: (each.scores.item(), each.correct.item()) for each in groups}
    assert found == {"1": (11, True), "2": (21, True), "3": (20, False)}


def test_rows_choose_among_several_environments():
    class Empty(Tank):
        def reset(self):
            self.level, self.mark = 0, 0

    problems = [Problem("Go.", "", row={"environment": name}) for name in ("tank", "empty")]
    groups = play(saying("Done."), make_task("math", environment={"tank": Tank, "empty": Empty}), *problems)
    assert [group.correct.item() for group in groups] == [False, True]


def test_a_reward_that_fails_stops_the_run():
    class Broken(Tank):
        def get_reward(self):
            return 1 / 0

    with pytest.raises(UserError, match="get_reward failed with ZeroDivisionError"):
        play(saying("Done."), make_task("math", environment=Broken))


def test_only_rows_that_mostly_repeat_one_prompt_are_told_apart():
    def distinct(questions):
        problems = ToolUse(environment=Tank).told_apart([Problem(each, "") for each in questions])
        return len({(each.question, each.context) for each in problems})

    assert (distinct("a" * 30), distinct("aabcdefghijk")) == (30, 11)


def test_a_stored_episode_is_not_played_again_unless_its_limit_or_its_task_differs(tmp_path):
    def played(limit, task):
        llm = llm_of(sampler := Careful(), limit)
        how = llm.limit_for, llm.sampling(EvalProtocol()), False, None, lambda _: None
        stream = Replay.of(llm, EvalProtocol(), tmp_path).record
        [(_, [reply])] = llm.collector(task).replies([(0, Prompt((Problem("Double 21.", "42"),), 0))], 1, *how, stream)
        return len(sampler.chats), reply.length, reply.pieces[0].answer

    task = make_task("number", tools=TOOLS)
    assert [played(limit, task) for limit in (999, 500, 200)] == [(2, 302, "42"), (0, 302, "42"), (2, 200, None)]
    assert played(200, make_task("number", tools=[double]))[0] == 2


def test_a_server_gets_its_own_message_back():
    asked = {"id": "call_7", "type": "function", "function": {"name": "double", "arguments": '{"number": 21}'}}
    said = {"role": "assistant", "reasoning": "Ask.", "tool_calls": [asked | {"signature": "x"}]}

    def first_turn(body):
        choice = {"finish_reason": "tool_calls", "message": said | {"content": None, "refusal": None}}
        usage = {"prompt_tokens": 50, "completion_tokens": 20}
        return (200, {"choices": [choice], "usage": usage}, {}) if len(body["messages"]) == 1 else None

    with FaultyServer(lambda result: result, refuse=first_turn) as server:
        [group] = play(ServerSampler(server.url, route="chat"), make_task("number", tools=TOOLS), limit=100)
    first, second = server.requests
    assert second["messages"][1:] == [
        said,
        {"role": "tool", "name": "double", "tool_call_id": "call_7", "content": "42"},
    ]
    assert [each["function"]["name"] for each in first["tools"]] == ["double", "halve"]
    assert (first["max_tokens"], second["max_tokens"]) == (100, 80)
    assert group.correct.all() and group.lengths.tolist() == [23]


def test_the_turns_of_an_episode_go_to_one_replica():
    def calling(body):
        choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": call("double", number=21)}}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 20}}, {}

    problems = [Problem(f"Question {number}", "42") for number in range(12)]
    with FaultyServer(str, refuse=calling) as one, FaultyServer(str, refuse=calling) as other:
        sampler = ServerSampler([one.url, other.url], route="chat")
        play(sampler, make_task("number", tools=TOOLS, max_turns=3), *problems)
    for server in (one, other):
        assert set(Counter(body["messages"][0]["content"] for body in server.requests).values()) == {3}


@pytest.mark.parametrize(
    ("template", "stop", "refusal"),
    [
        ("qwen3_5_think", "<|im_end|>", None),
        ("llama3_1", "<|eot_id|>", None),
        ("gptoss", "<|call|>", None),
        ("glm4moe", "<|observation|>", "cannot be read"),
        ("smollm2", "<|im_end|>", "leaves the tools out"),
    ],
)
def test_a_template_whose_calls_would_never_run_is_refused(template, stop, refusal):
    tokenizer = byte_tokenizer(trl_template(template), words=[stop])
    stop_ids = frozenset(tokenizer.encode(stop))
    reader = ReplyReader(PromptEncoder(PromptFormat("chat"), tokenizer, stop_ids), stop_ids, False)
    chat = Chat([{"role": "user", "content": "Go."}], True, schemas(ToolUse(TOOLS), Problem("", "")))
    try:
        Dialogue(chat, reader).check()
    except UserError as error:
        assert refusal and refusal in str(error)
    else:
        assert not refusal
