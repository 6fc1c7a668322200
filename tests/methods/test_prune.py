"""Which sentences go, and what is then learned."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from lit_reason.grading.thinking import ThinkingMarks
from lit_reason.methods.cuts import Thought, find_cuts
from lit_reason.methods.sentences import Sentences, ThinkingReply
from lit_reason.methods.skipping import skip_if_needless
from lit_reason.methods.waste import filler_words, select
from lit_reason.records import Problem, Prompt, Rollout
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.step.learner import Learner
from tests.logs.entries import pair, save
from tests.runs.workshop import fit, furnish
from tests.tiny import read_metrics

MARKS = ThinkingMarks.of(None)


@pytest.mark.parametrize(
    ("reply", "texts"),
    [
        ("Mrs. Lee pays 2.50 each. Why?\n\nSo 5", ["Mrs. Lee pays 2.50 each. ", "Why?\n\n", "So 5"]),
        ("1. Add them.\nStep 2: Halve it.", ["Add them.\n", "Halve it."]),
        ("<think>\nA. B.\n</think>\n\nC.", ["A. ", "B.", "C."]),
        ("<|channel|>analysis<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|>B.", ["A.", "B."]),
        ("Use:\n```python\nx = 1\ny = 2\n```\nDone.", ["Use:", "Done."]),
        ('<think>A. B.</think>\n<tool_call>\n{"name": "f"}\n</tool_call>', ["A. ", "B."]),
        ("Add:\n$$\nx = 1.\nY\n$$\nSo \\[\ny\n\\]\n$$", ["Add:\n", "$$\nx = 1.\nY\n$$\n", "So \\[\ny\n\\]\n", "$$"]),
        ("### Problem 1\nA. B.", ["A. ", "B."]),
        ("先加。再减。", ["先加。", "再减。"]),
        ("", []),
        ('{\n"why": "A. B.",\n"answer": 4\n}', []),
        ("<think>\n\n</think>\n\n<result>\n<count>4</count>\n</result>", []),
        ("count: 4\nunit: jars", []),
        ('Here it is. {\n"answer": 4,\n"unit": "jars"\n}', []),
        ("Here it is.\ncount: 4\nunit: jars", []),
        ("Here it is.\n<count>4</count>\n<unit>jars</unit>", []),
        ("Here it is.\n| count | 4 |\n| unit | jars |", []),
        ('Use:\n```json\n{"a": 4}\n```\nSum: 4\nAnswer: 4', ["Use:", "Sum: 4\n", "Answer: 4"]),
    ],
)
def test_sentences_lie_outside_marks_and_code(reply, texts):
    assert list(Sentences.of(reply, MARKS).texts) == texts


@pytest.mark.parametrize(
    ("kept", "text"),
    [
        ([1, 2, 3, 4], "<think>\nB.\n\nC.\n</think>\n\nD. E."),
        ([0, 1, 3, 4], "<think>\nA. B.\n</think>\n\nD. E."),
        ([3], "<think>\n\n</think>\n\nD."),
    ],
)
def test_the_spacing_around_the_marks_stays(kept, text):
    assert Sentences.of("<think>\nA. B.\n\nC.\n</think>\n\nD. E.", MARKS).only(kept) == text


def test_filler_is_what_the_model_brings_to_several_problems():
    replies = [("Ann's jars?", "So Ann needs jars."), ("Ann's jars?", "She needs lids."), ("Ann's cups?", "So Ann has")]
    assert filler_words((Problem(question, "1"), reply) for question, reply in replies) == {"so"}


@pytest.mark.parametrize(
    ("gold", "sentences", "choices", "results"),
    [
        ("7", ["Ann has jars.", "So 6 + 4 = 10.", "So 10 jars.", "10 - 3 = 7.", "Check: 7 + 3 = 10."], [[1, 3]], 2),
        ("10", ["Ann has 6.", "So Ann has 6.", "Ann sells 3.", "6 + 4 = 10."], [[0, 3]], 1),  # a fact that is used
        ("7", ["6 + 4 = 10.", "10 - 3 = 7.", "Is it 8?", r"\boxed{7}"], [[0, 1], [0, 1, 3]], 2),
        ("7", ["Try 11.", "Try 12.", "Try 11.", "It is 7."], [[0, 1, 3]], 3),  # a failed try is work too
        ("3", ["Ann sells 3.", "So 6 - 3 = 3.", "So 3."], [[0, 1], [0, 1, 2]], 1),  # the question holds the answer
        ("7", ["So 6 - 3 = 3.", "So 3 + 4 = 7."], [[0, 1]], 2),  # a step with no new number
        ("1000", ["It is 1,000.", "Thanks."], [[0]], 1),
        ("yes", ["So yes?", "Glass breaks.", "Nice day.", "Glass, so yes."], [[0], [0, 1, 3]], 0),
        ("yes", ["Glass breaks.", "Nice day.", "Glass, so YES.", "Her eyes."], [[0, 2]], 0),
        ("A", ["It is a jar.", "So A.", "It has a lid."], [[0, 1]], 0),  # an article is no answer
        ("", ["Japan.", "So.", "So.", "So.", "Bye."], [[0], [0, 1], [4]], 0),  # only the task can tell
        ("7", [], [], 0),
    ],
)
def test_working_stays_and_what_follows_the_answer_goes(gold, sentences, choices, results):
    assert select(sentences, Problem("Ann has 6 jars, buys 4 and sells 3.", gold), {"so"}) == (choices, results)


def test_a_block_of_code_ends_a_reply_that_states_no_answer():
    sentences = Sentences.of("Sort it.\n```python\nx = 1\n```\nThis sorts. Enjoy!", MARKS)
    [kept], _ = select(sentences.texts, Problem("Sort.", ""), set(), sentences.before_last_block)
    assert sentences.only(kept).rstrip() == "Sort it.\n```python\nx = 1\n```"


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("", "</think>"),  # the prompt has opened it
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_cut_takes_the_rest_of_the_thinking_with_its_code(opening, closing):
    reply = ThinkingReply.of(f"{opening}A. B.\n\nC.\n```\nx\n```{closing}D. E.", MARKS)
    assert (reply.thinking.first(2).reply, reply.closing, reply.said.reply) == (f"{opening}A. B.", closing, "D. E.")
    assert reply.thinking.first(0).reply == opening.rstrip()


@pytest.mark.parametrize("reply", ["A. B.", "<think>\n\n</think>\n\nA."])
def test_a_reply_may_have_no_thinking(reply):
    assert ThinkingReply.of(reply, MARKS) is None


@pytest.mark.parametrize(
    ("gold", "right_from", "cut", "tried"),
    [
        ("7", 0, 2, [2]),
        ("7", 3, 4, [2, 4]),  # the first 7 was a guess
        ("7", 5, 8, [2, 4]),
        ("", 2, 2, [4, 2, 1]),  # at a half, a quarter and an eighth
        ("B", 5, 8, [4]),  # naming an option is no arrival
        (r"\frac{1}{7}", 0, 1, [4, 2, 1]),  # nor is a formula's last number
    ],
)
def test_thinking_ends_at_the_first_place_where_a_forced_answer_is_right(gold, right_from, cut, tried):
    thinking, seen = Sentences.of("A. Try 7. B. So 7. C. D. E. F.", MARKS), []

    def forced_right(begun):
        seen.extend(text.count(".") for _, text in begun)
        return [text.count(".") >= right_from for _, text in begun]

    thought = Thought(Prompt((Problem("How many?", gold),), seed=0), thinking)
    assert find_cuts({0: thought, 1: thought}, forced_right) == {0: cut, 1: cut}
    assert seen == tried


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return furnish(tmp_path, max_position_embeddings=512)


@pytest.fixture
def learn_from(config, monkeypatch):
    """What a run learns from the replies. `forced` gives the ending after a text, and `unthought` after none."""
    tokenizer, taught, real_learn = AutoTokenizer.from_pretrained("model"), [], Learner.learn

    def learn(self, groups, budget):
        for each in (each for group in groups for each in group if each.teaches):
            taught.append(tokenizer.decode(each.rollout.tokens[:-1]))
            weighted = np.broadcast(each.rollout.tokens, each.advantage)
            run.heavier.append([(tokenizer.decode([token]), weight) for token, weight in weighted if weight != 1])
        return real_learn(self, groups, budget)

    def run(task, replies, forced=lambda _: " 4.", unthought=("It is 9.",) * 2):
        def rollout(text, sampling):
            return Rollout.written(np.array([*tokenizer.encode(text), min(sampling.stop_ids)], np.int32), stopped=True)

        def texts_for(request):
            prompt = tokenizer.decode(request.prompt_tokens)
            if len(request.seeds) == 3:
                return [forced(prompt)] * 3
            return unthought if "</think>" in prompt else replies

        def sample(self, requests, sampling, progress):
            return [[rollout(text, sampling) for text in texts_for(each)] for each in requests]

        question = "Add 2 and 3, and take 1 away."
        row = pair(question, "So 5 - 1 = 4.") if task == "agree" else {"question": question, "answer": "4"}
        save(config.parent / "one.jsonl", [row])
        monkeypatch.setattr(BuiltinSampler, "sample", sample)
        flags = ["--config=recommended", "--policy.name=model", f"--task={task}", "--data.train=one.jsonl"]
        flags += ["--data.val=null", "--budget.tokens=200", "--methods.problems=1", "--optim.prompts_per_update=1"]
        assert [row["train/updates"] for row in read_metrics(fit(config, "run", *flags))] == [len(taught)]
        return sorted(taught)

    run.heavier = []  # of each lesson, the tokens that weigh more than 1
    monkeypatch.setattr(Learner, "learn", learn)
    return run


WORDY = "Let me see. The sum is 5. Nice. From 5 we get 4. So \\boxed{4}. Thanks!"


@pytest.mark.parametrize(
    ("task", "replies", "learned"),
    [
        ("number", [WORDY, "It is 7."], ["The sum is 5. From 5 we get 4."] * 3),
        ("math", [WORDY, "Good. \\boxed{4}"], ["The sum is 5. From 5 we get 4. So \\boxed{4}."] * 3 + ["\\boxed{4}"]),
        ("math", ["So \\boxed{2\n+2}", "No."], ["So \\boxed{2\n+2}"]),  # no shorter form is right
        ("number", ["It is 7."] * 2, []),
    ],
)
def test_the_shortest_right_form_is_learned_and_thrice_if_it_has_steps(learn_from, task, replies, learned):
    assert learn_from(task, replies) == learned


@pytest.mark.parametrize(
    ("needs", "thinking"),
    [
        ("", "Let me see. The sum is 5. Nice. From 5 we get 4."),
        ("get 4", "Let me see. The sum is 5. Nice. From 5 we get 4."),
        ("So 4", "Let me see. The sum is 5. Nice. From 5 we get 4. Or 6? So 4."),
        ("Sure", "Let me see. The sum is 5. Nice. From 5 we get 4. Or 6? So 4. Sure."),
    ],
)
def test_thinking_stays_as_far_as_the_model_needs_it(learn_from, needs, thinking):
    reply = "<think>Let me see. The sum is 5. Nice. From 5 we get 4. Or 6? So 4. Sure.</think>Add.\n\n$$\nx = 4\n$$"
    learned = learn_from("number", [reply] * 2, forced=lambda text: " 4." if needs in text else " 9.")
    assert learned == [f"<think>{thinking}</think>$$\nx = 4\n$$"] * 2


THOUGHT = f"<think>\nSo 4.{' Let me check that again.' * 4}\n</think>\n\nFirst add.\n\nThat makes 4."
WORKED = "Well.\n\n$$\n5 - 1 = 4\n$$\n\nThat makes 4."


@pytest.mark.parametrize(
    ("unthought", "learned", "heavier"),
    [
        ([WORKED] * 2, "<think>\n</think>\n\n$$\n5 - 1 = 4\n$$", "<"),  # a token is a byte
        (["It is 9."] * 2, "<think>\nSo 4.\n</think>\n\nThat makes 4.", ""),
    ],
)
def test_thinking_is_skipped_or_cut_and_only_a_skip_weighs_more_at_first(learn_from, unthought, learned, heavier):
    assert learn_from("number", [THOUGHT] * 2, unthought=unthought) == [learned] * 2
    assert learn_from.heavier == [[(token, 16) for token in heavier], []]


def skipping_after(thinking, skipping):
    """Each letter is a reply, and each two a group. Gives the decision, and the start that was written."""
    kinds = {
        "R": ("<think>\nSo it is 4, as I thought.\n</think>\n4", True, True),
        "W": ("<think>\nSo it is 9, as I thought.\n</think>\n9", False, True),
        "C": ("<think>\nSo it is 4, as I thought. Or is it?", True, False),
        "B": ("<think>\n```\n2 + 2\n```\nSo 4.\n</think>\n4", True, True),
        "r": ("</think>4", True, True),
        "w": ("</think>9", False, True),
        "c": ("</think>4", True, False),
        "t": ("</think>Hm.</think>4", True, True),
        "l": ("</think>So it is 4, as I thought.", True, True),
    }
    starts = []

    def groups(letters):
        for two in zip(letters[::2], letters[1::2], strict=True):
            texts, correct, stopped = zip(*map(kinds.get, two), strict=True)
            yield SimpleNamespace(
                prompt=None,
                rollouts=[SimpleNamespace(text=text, stopped=each) for text, each in zip(texts, stopped, strict=True)],
                correct=np.array(correct)[:, None],
                lengths=np.array([*map(len, texts)]),
            )

    def sample(_, stored, start):
        starts.append(start)
        return [*groups(skipping)]

    reader = SimpleNamespace(text_of=lambda each: each.text, encode=str, encoder=SimpleNamespace(marks=MARKS))
    return bool(skip_if_needless([*groups(thinking)], SimpleNamespace(sample=sample), reader)), starts


@pytest.mark.parametrize(
    ("thinking", "skipping", "is_needless"),
    [
        ("R" * 200, "r" * 196 + "rwrw", True),  # it loses one reply in a hundred
        ("R" * 200, "r" * 194 + "rwrwrw", False),
        ("R" * 200, "r" * 194 + "rcrcrc", False),  # cut off
        ("R" * 200, "r" * 194 + "rtrtrt", False),  # it thinks all the same
        ("R" * 200, "l" * 200, False),  # as long as before
        ("RW" * 4 + "RC" * 4, "ww" * 2 + "rw" * 2 + "rr" * 4, False),  # it gains only where thinking was cut off
        ("R" * 196 + "WWWW", "wwww" + "r" * 196, False),  # the same accuracy, but two problems are lost
        ("RW", "ww", False),
    ],
)
def test_thinking_is_needless_if_replies_without_it_are_short_and_as_often_right(thinking, skipping, is_needless):
    assert skipping_after(thinking, skipping)[0] == is_needless


@pytest.mark.parametrize(("thinking", "starts"), [("BRRR", ["<think>\n</think>\n"]), ("Rrrr", [])])
def test_one_odd_reply_does_not_decide_how_thinking_is_skipped(thinking, starts):
    assert skipping_after(thinking, "rrrr")[1] == starts


@pytest.mark.parametrize(
    ("task", "said"), [("number", "count: 4\nunit: jars"), ("agree", "First add.\n\nSo 5 - 1 = 4.")]
)
@pytest.mark.parametrize("thinking", ["", "So 4."])
def test_what_a_caller_may_read_stays_whole(learn_from, task, said, thinking):
    unthought = ["So 5 - 1 = 9." if thinking else said] * 2
    learned = learn_from(task, [f"<think>So 4.{' Sure.' * 10}</think>{said}"] * 2, unthought=unthought)
    assert learned == [f"<think>{thinking}</think>{said}"] * 2
