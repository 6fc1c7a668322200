"""The Python API."""

import io
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from lit_reason.callbacks.budget import BudgetEnforcer
from lit_reason.data.cells import Unusable, text_of
from lit_reason.data.chats import question_of, turns_of
from lit_reason.data.questions import owner_key
from lit_reason.errors import require
from lit_reason.grading.prompt_format import PromptFormat
from lit_reason.llm import LLM
from lit_reason.predict.journal import Journal
from lit_reason.predict.solver import Prediction, Questions, Solver
from lit_reason.records import Message, Problem
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.sampling.sampler import Sampler
from lit_reason.sampling.server import ServerSampler
from lit_reason.settings import EvalProtocol, PolicySettings
from lit_reason.storage.settings_file import read_settings
from lit_reason.storage.trust import Trust
from lit_reason.stored_config import build
from lit_reason.tasks.choosing import AnyTask, make_task


class Predictor:
    """Answers questions, N to a prompt, as `lit-reason predict` does.

    A setting that is left as None is the export's own, and else that of `lit-reason validate`.

    Args:
        model: An export, or any model or LoRA adapter, as a folder or a Hub id.
        server: The address of an OpenAI-compatible server that serves it, or its replicas'. No weights are then loaded.
        problems_per_prompt: N.
        max_tokens: The limit on one reply, for all of its problems.
        force_answer: Make a reply that meets that limit answer in a few more tokens.
        temperature: 0 is greedy.
        top_p: Sample from the likeliest tokens that hold this share of the probability.
        seed: The same seed and questions give the same samples.
        task: How questions are put and answers are read: a name such as `number`, a function or a Task.
        prompt: The wording of a prompt.
        sampler: In place of `server`, any sampler, such as `ServerSampler(url, route="chat")`.
        device: Where local weights go; None is a GPU if there is one.
        trust_code: Let someone else's export name a task or a prompt class that is not lit-reason's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        server: str | Sequence[str] | None = None,
        problems_per_prompt: int | None = None,
        max_tokens: int | None = None,
        force_answer: bool | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int = 0,
        task: AnyTask | None = None,
        prompt: PromptFormat | None = None,
        sampler: Sampler | None = None,
        device: str | torch.device | None = None,
        trust_code: bool = False,
    ) -> None:
        require(server is None or sampler is None, "both server and sampler were given: leave one out")
        for name, count in {"problems_per_prompt": problems_per_prompt, "max_tokens": max_tokens}.items():
            require(count is None or (count >= 1 and count == int(count)), f"{name} must be a whole number, 1 or more")
        if server is not None:
            sampler = ServerSampler(server if isinstance(server, str) else list(server))
        name = os.fspath(model)
        trust = Trust(trust_code)
        stored = read_settings(name, trust)
        replaced = {"task": task, "prompt": prompt}
        used = {group: settings for group, settings in stored.items() if not replaced.get(group)}
        trust.check_imports(used)
        trust.check(used, scores=False)
        given: dict[str, Any] = {"problems_per_prompt": problems_per_prompt, "temperature": temperature, "top_p": top_p}
        protocol = EvalProtocol(**stored.get("eval", {}) | {key: v for key, v in given.items() if v is not None})
        policy = PolicySettings(name, **stored.get("policy", {}))
        given = {"eval_tokens": max_tokens and int(max_tokens), "force_answer": force_answer}
        budget = BudgetEnforcer(**stored.get("budget", {}) | {key: v for key, v in given.items() if v is not None})
        prompt = prompt or (build("prompt", stored["prompt"]) if stored else None)
        task = task or stored.get("task", "math")
        task = make_task(task)
        llm = LLM.open(policy, prompt or PromptFormat(), sampler or BuiltinSampler(), budget.limits)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        require(device.type in ("cpu", "cuda"), f"{device} is not supported: set device to cpu or cuda")
        fast_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        llm = llm.loaded(device, torch.bfloat16 if fast_bf16 else torch.float32)
        self._serving = llm.serving()
        self._solver = Solver(llm, task, protocol, seed)
        self._turn = threading.Lock()

    def predict(
        self, questions: Iterable[str | list[Message]], owners: Iterable[object] | None = None
    ) -> list[Prediction]:
        """A prediction for each question, in order. Calls from several threads take turns.

        Args:
            questions: The problems, each as text or as a list of chat messages.
            owners: Whose each question is. No prompt mixes owners, and a question with an empty one goes alone.
        """
        require(not isinstance(questions, str | bytes), "questions is one text: put it in a list")
        texts = list(questions)
        keys = [""] * len(texts) if owners is None else list(map(owner_key, owners))
        require(len(keys) == len(texts) and not isinstance(owners, str), "owners must list one owner for each question")
        asked = Questions()
        for text, owner in zip(texts, keys, strict=True):
            try:
                question, chat = (
                    (question_of(text), tuple(turns_of(text))) if isinstance(text, list) else (text_of(text), ())
                )
                asked.add(Problem(question, "", chat=chat), owner, None if question else "no question")
            except Unusable as reason:
                asked.add(Problem("", ""), owner, str(reason))
        journal = Journal(io.BytesIO(), len(texts))
        with self._turn:
            require(hasattr(self, "_solver"), "this Predictor was closed: make another")
            self._solver.solve(asked, journal)
        found = (asked.prediction(row, journal) for row in range(len(texts)))
        return [
            p if isinstance(text, list) else replace(p, question=text) for p, text in zip(found, texts, strict=True)
        ]

    def close(self) -> None:
        """Free the weights. Leaving a `with` block does so too."""
        with self._turn:
            self._serving.close()
            vars(self).pop("_solver", None)  # it holds the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
