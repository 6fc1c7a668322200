"""A run of TRL's GRPOTrainer. Its reward reads no text, so unlike ours it spends nothing on grading."""

import gc
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarking.measures import Step, now
from benchmarking.run_transformers import continuous_batching_options
from benchmarking.workloads import LEARNING_RATE, Job


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.marks: dict[str, float] = {}  # when each stage ended

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        gc.collect()  # so that no cache of the last step counts against it
        self.steps.append(Step())
        self.started = now()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.marks["learn"] = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks["update"] = now()
        starts = [self.started, *self.marks.values()]
        self.steps[-1].stages = {name: end - at for (name, end), at in zip(self.marks.items(), starts, strict=False)}
        self.steps[-1].finish(self.started)


class _TimedTrainer(GRPOTrainer):
    stopwatch: _Stopwatch

    def _generate(self, prompts: list[str]) -> Any:
        generated = super()._generate(prompts)
        self.stopwatch.marks["sample"] = now()
        self.stopwatch.steps[-1].note_rollouts(generated[0], generated[1], self.num_generations)
        return generated

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        scored = super()._generate_and_score_completions(inputs)
        self.stopwatch.marks["score"] = now()
        return scored


def untied_reward(completions: list[str], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]


def _config(job: Job) -> GRPOConfig:
    workload, settings = job.workload, job.workload.trl
    rollouts = workload.prompts * workload.group_size
    return GRPOConfig(
        output_dir=job.folder,
        seed=job.seed,
        use_cpu=job.device == "cpu",
        bf16=job.bf16,
        model_init_kwargs={"dtype": "float32"},
        max_steps=len(job.prompts),
        shuffle_dataset=False,
        num_generations=workload.group_size,
        max_completion_length=workload.budget,
        loss_type="grpo",
        beta=workload.kl,
        use_bias_correction_kl=False,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=rollouts // settings.micro_batch,
        gradient_checkpointing=settings.checkpointing,
        cache_implementation="static" if settings.sampler == "static" else None,
        use_transformers_continuous_batching=settings.sampler == "continuous",
        transformers_continuous_batching_config=continuous_batching_options(job),
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def run(job: Job) -> tuple[list[Step], int]:
    rank, stopwatch = job.workload.lora_rank, _Stopwatch()
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
    trainer = _TimedTrainer(
        model=job.model,
        reward_funcs=untied_reward,
        args=_config(job),
        train_dataset=Dataset.from_dict({"prompt": [text for step in job.prompts for text in step]}),
        peft_config=lora,
        callbacks=[stopwatch],
    )
    trainer.stopwatch = stopwatch
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return stopwatch.steps, trainer.get_num_trainable_parameters()
