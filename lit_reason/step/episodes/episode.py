"""One episode, from the environment's reset to its reward."""

import copy
import functools
import logging
import re
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lit_reason.errors import UserError
from lit_reason.records import Chat, Episode, Message, Problem, Prompt, Rollout, Turn
from lit_reason.rl.micro_batches import shared_prefix_length
from lit_reason.sampling.sampler import Request, TextRollout
from lit_reason.seeds import derive_seed
from lit_reason.step.episodes.dialogue import Dialogue, result_of
from lit_reason.step.episodes.generators import Generators, draw_from, seeded_generators
from lit_reason.step.episodes.workers import Work, Worker
from lit_reason.step.replies import ReplyReader, length_of, prompt_length
from lit_reason.tasks import Completion, Task
from lit_reason.tasks.tool_use import ToolUse
from lit_reason.terminal import one_line

log = logging.getLogger(__name__)

# It yields a request and is sent its rollouts, or yields the user's code and is sent a future that has ended.
Steps = Generator[Request | Work, Any, Any]

_OUTAGE = re.compile("Timeout|Connect|Network|URLError|RateLimit|Unavailable")
_warned: set[tuple[str, type]] = set()


@dataclass(frozen=True, kw_only=True)
class EpisodeRequest(Request):
    """An episode for each seed. `limit` is on the model's own tokens in all its turns."""

    prompt: Prompt
    task: Task
    chat_of: Callable[[Sequence[Problem]], Chat]
    context_window: int
    completion: Completion  # with what a reward function may ask of the run
    is_scored: bool  # as it ends, while its environment is still there

    @property
    def tool_use(self) -> ToolUse:
        assert self.task.tool_use
        return self.task.tool_use

    @property
    def problem(self) -> Problem:
        return self.prompt.problems[0]


def play(request: EpisodeRequest, seed: int, worker: Worker, reader: ReplyReader) -> Steps:
    """Returns the rollout, and the environment's reward if it gives one."""
    observation = ""
    if worker.factory:
        # A whole group gets the same task, and so do both sides of a comparison. Later luck is each episode's own.
        reset = functools.partial(_reset, request, worker, seeded_generators(request.prompt.seed))
        observation = yield from _required(reset, "reset")
        worker.generators = seeded_generators(seed)
        observation = "" if observation is None else _as_text(observation)
    dialogue = Dialogue(request.chat_of([request.problem.observing(observation)]), reader)
    turns: list[Turn] = []
    rollouts: list[Rollout] = []
    before = request.prompt_tokens
    left = request.limit
    while (limit := min(left, request.context_window - len(dialogue.tokens))) > 0:
        context = dialogue.tokens
        turn_seed = derive_seed(seed, "turn", len(turns))
        sampled = yield Request(context, (turn_seed,), limit, dialogue.sent, request.control, episode=seed)
        if not sampled:  # a server may refuse one prompt of a prediction
            break
        [rollout] = sampled
        message = dialogue.message(rollout)
        results, errors = yield from _call_tools(request, worker, message)
        kept = shared_prefix_length([before, context])
        length = length_of(rollout)
        text = reader.text_of(rollout) if isinstance(rollout, TextRollout) else ""
        edit = len(before) - kept, context[kept:].copy()
        failures = len(errors), sum(map(_is_outage, errors))
        turns.append(Turn(*edit, length, prompt_length(rollout, context), text, message, tuple(results), *failures))
        rollouts.append(rollout)
        before = np.concatenate([context, rollout.tokens])
        left -= length
        if not results or len(turns) == request.tool_use.max_turns or not dialogue.go_on(rollout, message, results):
            break
    reward = None
    if request.is_scored and hasattr(worker.environment, "get_reward"):
        reward = yield from _required(worker.environment.get_reward, "get_reward")
    return _joined(rollouts, Episode(tuple(turns), observation)), reward


def _reset(request: EpisodeRequest, worker: Worker, generators: Generators) -> Any:
    if worker.environment is None and worker.factory:
        worker.environment = worker.factory()
    row = copy.deepcopy(dict(request.problem.row))
    if None not in request.tool_use.factories:
        row.pop("environment", None)
    draw_from(generators)
    return worker.environment.reset(**row)


def _required(work: Work, method: str) -> Steps:
    """No episode can do without it, and a score must not be made up."""
    ended: Future[Any] = yield work
    if error := ended.exception():
        cure = "mend it, or raise --task.timeout" if isinstance(error, TimeoutError) else "mend it, or the data"
        raise UserError(f"the environment's {method} failed with {one_line(repr(error), 300)}: {cure}") from error
    return ended.result()


def _call_tools(request: EpisodeRequest, worker: Worker, message: Message) -> Steps:
    """Returns a result for each call, and the errors. The model's text only picks a tool and fills it in."""
    tools = request.tool_use.offered(request.problem, worker.environment)
    results = []
    errors = []
    for call in message.get("tool_calls", ()):
        name, arguments = str(call["function"]["name"]), copy.deepcopy(call["function"]["arguments"])
        error: BaseException | None
        if name not in tools:
            error = LookupError(f"there is no tool {name}")
        elif not isinstance(arguments, dict):
            error = TypeError("the arguments must be a JSON object")
        else:
            ended: Future[Any] = yield functools.partial(tools[name], **arguments)
            if error := ended.exception():
                _warn_once(name, error)
        if error:
            errors.append(error)
        results.append(result_of(call, _as_text({"error": str(error)} if error else ended.result())))
    return results, errors


def _is_outage(error: BaseException) -> bool:
    """By status or by name, as each client of HTTP or of a database has its own classes."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int) and (status == 429 or status >= 500):
        return True
    return any(_OUTAGE.search(kind.__name__) for kind in type(error).__mro__)


def _warn_once(name: str, error: BaseException) -> None:
    if (name, type(error)) not in _warned:
        _warned.add((name, type(error)))
        log.warning(f"The tool {name} failed with {one_line(repr(error), 200)}. The model is told, and goes on.")


def _as_text(value: Any) -> str:
    """TRL also takes a list of a message's parts."""
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        kinds = {str(part.get("type")) for part in value}
        if "image" in kinds and any("image" in part for part in value):
            raise UserError("a tool or an environment gave an image, and episodes hold only text: return text")
        if kinds == {"text"} and all("text" in part for part in value):
            value = "".join(str(part["text"]) for part in value)
    return str(value).encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair


def _joined(rollouts: list[Rollout], episode: Episode) -> Rollout:
    """It has stopped only if its last turn is an answer."""
    if not rollouts:
        return Rollout(np.zeros(0, np.int32), np.zeros(0, np.float32), False, episode=episode)
    last = rollouts[-1]
    stopped = last.stopped and not episode.turns[-1].results
    if isinstance(last, TextRollout):
        length = sum(turn.length for turn in episode.turns)
        whole = TextRollout(stopped, text=last.text, length=length, prompt_length=episode.prompt_length)
        return replace(whole, episode=episode, unsampled=last.unsampled)
    tokens = np.concatenate([each.tokens for each in rollouts])
    logprobs = np.concatenate([each.logprobs for each in rollouts])
    return replace(last, tokens=tokens, logprobs=logprobs, stopped=stopped, episode=episode)
