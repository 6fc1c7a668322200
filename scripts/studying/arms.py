"""What is compared. Every arm is a shipped recipe, with the miniature's sizes in place of the paper's."""

from dataclasses import dataclass, replace

BASE = "base"
_SIZES_OF_RL = ("--optim.prompts_per_update=null", "--rollout.group_size=8")
SHARED_FLAGS = (
    "--optim.warmup_steps=0",
    "--rollout.max_rounds=1",  # refilling would leave DAPO's arms fewer updates for the same tokens
    "--pass_ratio.start=first",
    "--pass_ratio.decay=0.9",
    "--policy.activation_checkpointing=false",
    "--budget.eval_tokens=512",
    "--eval.top_p=1",
    "--trainer.max_steps=10000",  # the allowance of tokens ends a run
)


@dataclass(frozen=True)
class Knob:
    """The one flag that an arm may tune, its three trials, and the one that `--tune` found best."""

    flag: str
    trials: tuple[float, float, float]
    chosen: float


@dataclass(frozen=True)
class Arm:
    name: str
    config: str = ""
    fixed: tuple[str, ...] = ()
    knob: Knob | None = None
    scaled: bool = False  # also evaluated at N = 1 to 5
    validates: bool = False  # as it trains, out of its own tokens; its best checkpoint is then the one evaluated
    sizes: tuple[str, ...] = _SIZES_OF_RL

    @property
    def flags(self) -> tuple[str, ...]:
        return (*self.fixed, f"--{self.knob.flag}={self.knob.chosen}") if self.knob else self.fixed

    def trials(self) -> list["Arm"]:
        if not self.knob:
            return []
        knobs = (replace(self.knob, chosen=value) for value in self.knob.trials)
        return [replace(self, name=f"{self.name}@{knob.chosen}", knob=knob) for knob in knobs]


def _lr(chosen: float) -> Knob:
    return Knob("optim.lr", (0.0005, 0.001, 0.002), chosen)


def _alpha(chosen: float) -> Knob:
    return Knob("reward.alpha", (0.2, 1, 4), chosen)


def _limit(chosen: int, problems: int = 1) -> Knob:
    return Knob("budget.tokens", (45 * problems, 60 * problems, 75 * problems), chosen)


# Every step has 12 problems. Few of the starting model's rollouts reach 200 tokens.
_RATE = "--optim.lr=0.001"
_TWELVE = "--data.prompts_per_step=12"
_ALONE = (_RATE, _TWELVE, "--budget.tokens=200")
_THREES = (_RATE, "--data.prompts_per_step=4")
_BCR = Arm("bcr", "bcr", _THREES, _limit(225, 3), scaled=True)
_DEEPCOMPRESS = Arm("deepcompress", "deepcompress", _ALONE, _alpha(1))
# No rollout of a group of 8 can lie 3 standard deviations out, and KL-Cov needs a second update.
_DOT = (*_ALONE, "--rollout.group_size=16", "--data.prompts_per_step=6", "--optim.prompts_per_update=3")
_BREVITY = Arm("brevity", "brevity", (_TWELVE,), validates=True)
_ALIKE = "{class_path: lit_reason.rl.brevity.Brevity, init_args: {weight: 1.5, by_pass_rate: false}}"
_ABLATIONS = {
    "no_pass_rate": f"--reward.terms=[{_ALIKE}]",
    "usual_rate": "--optim.target_kl=null",
    "no_budget": "--budget.tokens=512",
    "hot": "--rollout.temperature=1",
}

_ARMS = (
    Arm(BASE, scaled=True),
    Arm("grpo", "grpo", _ALONE, _lr(0.001)),
    Arm("dapo", "dapo", _ALONE, _lr(0.001)),
    _BCR,
    _DEEPCOMPRESS,
    Arm("dler", "dler", _ALONE, _limit(45)),
    Arm("dot", "dot", (*_DOT, "--reviser.margin=4"), Knob("reviser.stds", (1, 2, 3), 1)),
    Arm("on_policy_sft", "on_policy_sft", _ALONE, _limit(45)),
    Arm("shorter_wins", "shorter_wins", _ALONE, _alpha(4)),
    Arm("hard_cap", "grpo", _ALONE, _limit(45)),
    Arm("length_penalty", "grpo", _ALONE, Knob("reward.length_penalty", (0.25, 1, 4), 4)),
    Arm("fixed_penalty", "deepcompress", (*_DEEPCOMPRESS.flags, "--reward.beta=1")),
    Arm("fixed_bonus", "deepcompress", (*_DEEPCOMPRESS.flags, "--reward.beta=-1")),
    Arm("no_correct_only", "deepcompress", (*_DEEPCOMPRESS.flags, "--reward.correct_only=false")),
    Arm("no_ema", "deepcompress", (*_DEEPCOMPRESS.flags, "--pass_ratio.decay=0")),
    Arm("combined", "combined", (*_BCR.flags, _DEEPCOMPRESS.flags[-1])),
    Arm("bcr_guarded", "bcr", (*_THREES, "--budget.tokens=auto", "--budget.tighten=true")),
    Arm("bcr_lag", "bcr", (*_BCR.flags, "--rollout.lag=1", "--sampler=studying.detached.DetachedSampler")),
    _BREVITY,
    replace(_BREVITY, name="brevity_lag", fixed=(_TWELVE, "--rollout.lag=1")),
    *(replace(_BREVITY, name=f"brevity_{name}", fixed=(_TWELVE, flag)) for name, flag in _ABLATIONS.items()),
    Arm("recommended", "recommended", sizes=()),
)
ARMS = {arm.name: arm for arm in _ARMS}
