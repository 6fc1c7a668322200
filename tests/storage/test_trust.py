import pytest

from lit_reason.cli.arguments import trust_in
from lit_reason.errors import UserError
from lit_reason.storage.trust import Trust, is_own, remember

PROMPT = {"class_path": "lit_reason.grading.prompt_format.PromptFormat", "init_args": {"instruction": "url: a.b"}}
VLLM = "lit_reason.sampling.vllm.VllmSampler"


def check(stored, named=None, scores=True):
    trust = Trust()
    trust.allow(named or {})
    trust.admit(stored, "theirs.ckpt")
    trust.check_imports(stored)
    trust.check(stored, scores)


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"task": {"name": "theirs.hook.T.x"}}, {"task.name": "theirs.hook.T.x"}),
        ({"task": {"name": "function:theirs.score"}}, {"task.name": "theirs.score"}),
        ({"task": {"name": "judge", "url": "http://127.0.0.1:9"}}, {"task.url": "http://127.0.0.1:9"}),
        ({"task": {"args": {"url": "http://127.0.0.1:9"}}}, {"task.args.url": "http://127.0.0.1:9"}),
        ({"data": {"val": [{"source": "a", "task": {"name": "a.b"}}]}}, {"data.val": "[{source: a, task: a.b}]"}),
        ({"data": {"val": "[{source: a, task: a.b}]"}}, {"task.name": "a.b"}),
        ({"prompt": {"class_path": "theirs.P"}}, {"prompt": "theirs.P"}),
        ({"prompt.class_path": "theirs.P"}, {"prompt": {"class_path": "theirs.P"}}),
        ({"prompt": "lit_reason.cli.Path"}, {"prompt": "lit_reason.cli.Path"}),
        ({"prompt": "lit_reason.__main__.X"}, {"prompt": "lit_reason.__main__.X"}),
        ({"reward": {"init_args": {"terms": [{"class_path": "theirs.T"}]}}}, {"reward.terms+": "theirs.T"}),
        ({"task": {"args": {"x": {"class_path": VLLM}}}}, {"task.args.x.class_path": VLLM}),
        ({"sampler": {"class_path": VLLM, "init_args": {"launch": "./run"}}}, {"sampler.launch": "./run"}),
        ({"sampler": {"init_args": {"launch": True}}}, {"sampler.launch": "true"}),
        ({"sampler": {"init_args": {"args": "--trust-remote-code"}}}, {"sampler.args": "--trust-remote-code"}),
        ({"sampler": {"init_args": {"urls": ["http://a", "http://b"]}}}, {"sampler.urls": '["http://a", "http://b"]'}),
        ({"methods": [{"class_path": "theirs.M"}]}, {"methods+": "theirs.M"}),
        ({"trainer": {"callbacks": [{"class_path": "theirs.C"}]}}, {"trainer.callbacks+": "theirs.C"}),
        ({"trainer": {"logger": "WandbLogger"}}, {"trainer.logger": "WandbLogger"}),
        ({"trainer": {"logger": {"dict_kwargs": {"entity": "them"}}}}, {"trainer.logger.entity": "them"}),
        ({"trainer": {"profiler": "theirs"}}, {"trainer.profiler": "theirs"}),
        ({"config": ["more.yaml"]}, {"config": "more.yaml"}),
    ],
)
def test_a_stored_config_names_only_what_the_user_names_too(stored, named):
    with pytest.raises(UserError, match=r"theirs\.ckpt names .* --trust_code"):
        check(stored)
    check(stored, named)


def test_our_own_parts_need_no_trust():
    terms = [{"class_path": "lit_reason.rl.terms.Term"}]
    sampler = {"class_path": VLLM, "init_args": {"urls": "http://localhost:8000", "launch": False, "args": ""}}
    trainer = {"strategy": "fsdp", "accelerator": "cpu", "logger": False, "precision": "bf16-mixed"}
    parts = {"prompt": PROMPT, "reward": {"init_args": {"terms": terms}}, "sampler": sampler, "trainer": trainer}
    check({"output": "runs/a.1", "task": {"name": "code"}, "data": {"train": "a.jsonl"}, **parts})


def test_a_name_under_another_flag_is_not_the_same_thing():
    with pytest.raises(UserError, match="launch"):
        check({"sampler": {"init_args": {"launch": "theirs/a.ckpt"}}}, {"ckpt_path": "theirs/a.ckpt"})


def test_a_reward_function_does_not_count_where_nothing_is_scored():
    check({"task": {"name": "function:theirs.score"}}, scores=False)


def test_a_receipt_holds_for_the_same_config_and_the_same_code(tmp_path, monkeypatch):
    config = {"task": {"name": "receipt_code.inner.rewards.score"}, "policy": {"name": "mine"}}
    for name in ("mine", "theirs"):
        (tmp_path / name / "receipt_code/inner").mkdir(parents=True)
        (tmp_path / name / "receipt_code/inner/rewards.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "mine")
    assert not is_own(config)
    remember(config)
    monkeypatch.syspath_prepend(tmp_path / "mine")  # the same code, by a longer path
    check(config)
    assert not is_own(config | {"policy": {"name": "theirs"}})
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    assert not is_own(config)


def test_a_stored_file_cannot_vouch_for_itself_through_a_file_that_it_extends(tmp_path):
    (tmp_path / "a/a").mkdir(parents=True)
    (tmp_path / "lit_reason.yaml").write_text("extends: a/more.yaml")
    (tmp_path / "a/more.yaml").write_text("extends: a/more.yaml")
    (tmp_path / "a/a/more.yaml").write_text("prompt: theirs.P")
    with pytest.raises(UserError, match="--extends"):
        trust_in([f"--config={tmp_path / 'lit_reason.yaml'}"])


def test_the_receipt_of_a_config_does_not_cover_another_task_beside_it():
    config = {"task": {"name": "mine.T"}}
    remember(config)
    remember({"task": {"name": "mine.inner.T"}})

    def use(task):
        trust = Trust()
        trust.admit(config, "mine.ckpt", task)
        trust.check({"task": task})

    use({"name": "mine.inner.T"})
    with pytest.raises(UserError, match=r"theirs\.T"):
        use({"name": "theirs.T"})
