"""A rollout as text: its answers, its segments and their tokens."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lit_reason.grading.prompt_format import PromptEncoder
from lit_reason.records import Episode, Prompt, Rollout
from lit_reason.sampling.sampler import TextRollout
from lit_reason.step.prompting import ChatEncoder
from lit_reason.tasks import Completion, Task
from lit_reason.tasks.packing import CUT_OFF, Piece
from lit_reason.tasks.summaries import without_doubtful_answers
from lit_reason.tasks.tool_calls import with_json_calls

_OPENING_TOKENS = 64  # the end of a prompt, in which a template opens the thinking


@dataclass(frozen=True)
class Reply:
    """One rollout of a prompt of N problems, read but not graded. It is the same from every sampler."""

    prompt: Prompt
    prompt_tokens: np.ndarray
    rollout: Rollout
    text: str  # without the stop token
    pieces: list[Piece]  # [N]
    spans: list[tuple[int, int]]  # [N] each segment's range of tokens, empty when not reached
    length: int  # tokens
    well_formed: bool

    @property
    def piece_tokens(self) -> list[Any]:
        if isinstance(self.rollout, TextRollout):  # a token that a server only counted is -1
            return [np.full(end - start, -1) for start, end in self.spans]
        return [self.rollout.tokens[start:end] for start, end in self.spans]

    def completions(self, run: Completion, drafts: bool) -> list[Completion]:
        """[N] for the task. `run` has the fields that are the run's, and `drafts` is as in `Collector.grade`."""
        episode = self.rollout.episode
        return [
            replace(
                run,
                problem=problem.observing(episode.observation) if episode else problem,
                text=piece.text,
                answer=piece.answer or (piece.draft if drafts else None),
                tokens=tokens,
                episode=episode,
            )
            for problem, piece, tokens in zip(self.prompt.problems, self.pieces, self.piece_tokens, strict=True)
        ]

    @property
    def texts(self) -> tuple[str, ...]:
        """[N] the text, cut where a segment starts. Text in no segment stays with the part before it."""
        starts = [piece.span[0] if piece.span else len(self.text) for piece in self.pieces[1:]]
        cuts = [0, *reversed(list(itertools.accumulate(reversed(starts), min))), len(self.text)]
        return tuple(self.text[start:end] for start, end in itertools.pairwise(cuts))


@dataclass(frozen=True)
class ReplyReader:
    encoder: PromptEncoder
    stop_ids: Collection[int]
    lenient: bool

    def read(self, rollout: Rollout, prompt: Prompt, prompt_tokens: np.ndarray, task: Task) -> Reply:
        if rollout.episode:
            return self._read_episode(rollout, rollout.episode, prompt, prompt_tokens, task)
        text = self.text_of(rollout)
        if isinstance(rollout, TextRollout):
            length, edge = rollout.length, self._estimated_edges(rollout, text)
        else:
            length, edge = len(rollout.tokens), self._sampled_edges(rollout.tokens, text)
        stopped = rollout.stopped
        in_think = self.encoder.starts_in_think(stopped)
        standard = self.encoder.marks.standardised(text)
        questions = [problem.question for problem in prompt.problems]
        read = functools.partial(
            task.read, stopped=stopped, in_think=in_think, lenient=self.lenient, questions=questions
        )
        pieces, in_format = read(standard, len(questions))
        if len(pieces) > 1:
            pieces = without_doubtful_answers(standard, task, questions, pieces, in_think, self.lenient)
        elif stopped and (tools := prompt.problems[0].tools):
            standard = with_json_calls(standard, tools, getattr(self.encoder, "tokenizer", None))
            (called,), in_format = read(standard, 1)
            pieces = [replace(called, span=pieces[0].span, text=pieces[0].text)]  # those stay the model's own
        # The stop token goes with the last segment.
        spans = [
            (edge(span[0]), length if span[1] == len(text) else edge(span[1])) if (span := piece.span) else (0, 0)
            for piece in pieces
        ]
        spent = length + rollout.unsampled
        return Reply(prompt, prompt_tokens, rollout, text, pieces, spans, spent, stopped and in_format)

    def _read_episode(
        self, rollout: Rollout, episode: Episode, prompt: Prompt, prompt_tokens: np.ndarray, task: Task
    ) -> Reply:
        """The task reads the last turn. The reply's text is the whole episode, for people to read."""
        if isinstance(rollout, TextRollout):
            said = [turn.text for turn in episode.turns]
        else:  # without each turn's stop token
            said = [
                self.decode(rollout.tokens[start : end - bool(turn.results or rollout.stopped)])
                for turn, (start, end) in zip(episode.turns, rollout.turn_spans, strict=True)
            ]
        text = f"<observation>\n{episode.observation}\n</observation>\n" if episode.observation else ""
        for turn, own in zip(episode.turns, said, strict=True):
            text += own + "".join(f"\n<tool_response>\n{each['content']}\n</tool_response>\n" for each in turn.results)
        [piece], in_format = task.read(
            self.encoder.marks.standardised(said[-1] if said else ""),
            1,
            stopped=rollout.stopped,
            in_think=self.encoder.starts_in_think(rollout.stopped),
            lenient=self.lenient,
            questions=[prompt.problems[0].question + episode.observation],
        )
        if not rollout.stopped:  # what it wrote on its way to another call is no answer
            piece = replace(piece, answer=None, draft=None, error=CUT_OFF)
        length = length_of(rollout)
        pieces = [replace(piece, span=(0, len(text)))]
        spent = length + rollout.unsampled
        return Reply(prompt, prompt_tokens, rollout, text, pieces, [(0, length)], spent, rollout.stopped and in_format)

    def text_of(self, rollout: Rollout) -> str:
        if isinstance(rollout, TextRollout):
            return self._without_stop(rollout)
        return self.decode(rollout.tokens[: len(rollout.tokens) - rollout.stopped])

    def tokens_of(self, rollout: Rollout) -> np.ndarray:
        """As they were sampled, or for a server's text as the tokenizer would choose them."""
        return self.encode(self._without_stop(rollout)) if isinstance(rollout, TextRollout) else rollout.tokens

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int32)

    def end_of_thinking(self, prompt_tokens: np.ndarray, text: str) -> str:
        """What closes the thinking of an unfinished reply; nothing if it is not thinking."""
        opened = self.decode(prompt_tokens[-_OPENING_TOKENS:]) if self.encoder.in_think else ""
        return self.encoder.marks.closing(opened + text)

    def decode(self, tokens: np.ndarray) -> str:
        return self.encoder.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)

    def _without_stop(self, rollout: TextRollout) -> str:
        """Some servers spell it out."""
        stops = (self.decode(np.array([token])) for token in self.stop_ids if rollout.stopped)
        return min((rollout.text.removesuffix(stop) for stop in stops), key=len, default=rollout.text)

    def _sampled_edges(self, tokens: np.ndarray, text: str) -> Callable[[int], int]:
        """From a place in the text to the sampled tokens before it. Encoding the text again could give other tokens."""

        @functools.cache
        def edge(character: int) -> int:
            if not character:
                return 0
            # Not by length: the first byte of a character already decodes to a placeholder for it.
            before, counts = text[:character], range(len(tokens))
            return bisect.bisect_left(counts, True, key=lambda count: self.decode(tokens[:count]).startswith(before))

        return edge

    def _estimated_edges(self, rollout: TextRollout, text: str) -> Callable[[int], int]:
        """The server's count, shared out by the tokens that the tokenizer would choose, or else by characters."""
        shown = max(rollout.length - rollout.hidden - rollout.stopped, 0)
        if isinstance(self.encoder, ChatEncoder):
            return lambda character: rollout.hidden + round(shown * character / max(len(text), 1))
        tokens = self.encode(text)
        lost = len(text) - len(again := self.decode(tokens))  # some tokenizers drop a leading space
        edge = self._sampled_edges(tokens, again)
        return lambda character: round(shown * edge(max(character - lost, 0)) / max(len(tokens), 1))


def length_of(rollout: Rollout) -> int:
    return rollout.length if isinstance(rollout, TextRollout) else len(rollout.tokens)


def prompt_length(rollout: Rollout, prompt_tokens: np.ndarray) -> int:
    """A server's own count, where there is one."""
    if rollout.episode:
        return rollout.episode.prompt_length
    return rollout.prompt_length if isinstance(rollout, TextRollout) else len(prompt_tokens)
