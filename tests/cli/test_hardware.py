import inspect
import itertools
import re

import pytest
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lit_reason.errors import UserError
from lit_reason.recipes import shipped
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.settings import OptimSettings
from lit_reason.strategies import ShardedStrategy, check_trainer
from lit_reason.workflows.trainer_flags import TRAINER_DEFAULTS, settle_trainer_flags

TORCHRUN = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "2"}
SLURM = {"SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "3", "SLURM_JOB_NAME": "job"}


def settle(eight_bit=False, merge=True, **flags):
    defaults = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}
    flags = defaults | TRAINER_DEFAULTS | {"accelerator": "cpu"} | flags
    flags = settle_trainer_flags(flags)
    trainer = Trainer(**{name: flags[name] for name in ("accelerator", "strategy", "precision", "logger")})
    check_trainer(trainer, OptimSettings(eight_bit=eight_bit), BuiltinSampler(merge=merge))
    return flags


def test_fsdp_means_fsdp2_and_a_cpu_computes_in_float32():
    assert type(settle(strategy="fsdp")["strategy"]) is ShardedStrategy
    assert settle()["precision"] == "32-true"
    assert settle(precision="bf16")["precision"] == "bf16-mixed"


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"strategy": "fsdp", "eight_bit": True}, "--optim.eight_bit=false"),
        ({"strategy": "fsdp", "merge": False}, "--sampler.merge=true"),
        ({"strategy": "deepspeed"}, "use auto, ddp or fsdp"),
        ({"strategy": "ddp_spawn"}, "use auto, ddp or fsdp"),
        ({"precision": "bf16-true"}, "use bf16-mixed"),
        ({"precision": "16-mixed"}, "use bf16-mixed"),
        ({"strategy": DDPStrategy(start_method="spawn")}, "use auto, ddp or fsdp"),
        ({"accelerator": "tpu"}, "cpu or cuda"),
        ({"max_epochs": 3}, "--trainer.max_steps"),
        ({"accumulate_grad_batches": 4}, "--optim.micro_batch_tokens"),
        ({"gradient_clip_val": 1.0}, "--optim.max_grad_norm"),
        ({"val_check_interval": 0.5}, "counts steps"),
        ({"val_check_interval": "00:01:00:00"}, "counts steps"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(flags, cure):
    with pytest.raises(UserError, match=re.escape(cure)):
        settle(**flags)


@pytest.mark.parametrize("environment", [TORCHRUN, SLURM], ids=["torchrun", "slurm"])
def test_devices_and_nodes_follow_the_launcher(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (settle()["devices"], settle()["num_nodes"]) == (2, 3)
    for devices in (2, "2", [0, 3], "0,3"):
        assert settle(devices=devices, num_nodes=3)["devices"] == devices
    for flags in ({"devices": 4}, {"devices": [2]}, {"num_nodes": 2}):
        with pytest.raises(UserError, match=r"started 2 process\(es\) on each of 3"):
            settle(**flags)


def test_hardware_and_method_recipes_set_different_keys():
    def keys(name):
        return {(group, key) for group, flags in yaml.safe_load(shipped()[name].read_text()).items() for key in flags}

    methods = ("bcr", "deepcompress", "combined", "grpo", "dapo")
    for hardware, method in itertools.product(("lora", "qlora", "fsdp"), methods):
        assert keys(hardware).isdisjoint(keys(method))
