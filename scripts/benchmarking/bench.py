"""Preparing a run's model and prompts, and summing up what the run measured."""

import hashlib
import platform
import re
import tempfile
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from benchmarking.floor import matrix_rate, needed_flops
from benchmarking.process import run_alone
from benchmarking.random_model import save_random_model
from benchmarking.results import Run
from benchmarking.workloads import RANDOM_MODELS, SAMPLERS, Job, Workload
from lit_reason.data.generated import generate_problems
from lit_reason.data.grouping import TrainingPrompts
from lit_reason.grading.prompt_format import INSTRUCTION, PromptEncoder, PromptFormat
from lit_reason.records import Chat, Problem
from lit_reason.tasks import MathTask


class Bench:
    def __init__(self, folder: Path) -> None:
        transformers.logging.disable_progress_bar()
        self.folder, self.device = folder, "cuda" if torch.cuda.is_available() else "cpu"
        self.rate = matrix_rate(self.device)

    def machine(self) -> dict[str, Any]:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        return {
            "device": torch.cuda.get_device_name() if self.device == "cuda" else names[0],
            "threads": torch.get_num_threads(),
            "memory GiB": round(psutil.virtual_memory().total / 2**30),
            "precision": "bf16" if self.device == "cuda" else "float32",
        } | {name: metadata.version(name) for name in ("torch", "transformers", "trl") if util.find_spec(name)}

    def prepare(self, workload: Workload, trainer: str, seed: int) -> Job:
        """The prompts are the ones that `fit` draws from this seed."""
        problems = _problems(str(workload.problems))
        model = self._model(workload, problems)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        encoder = PromptEncoder(PromptFormat(), tokenizer, [tokenizer.eos_token_id])
        source = TrainingPrompts(problems, workload.problems_per_prompt, seed)
        warm_up = int(trainer == "compiled" or self.device == "cuda")  # compiling is start-up
        drawn = [source.draw(step, workload.prompts, stream=0) for step in range(warm_up + workload.steps)]
        texts = [
            [encoder.render(Chat(MathTask().prompt(prompt.problems, encoder.wording), True)) for prompt in step]
            for step in drawn
        ]
        return Job(workload, trainer, model, texts, warm_up, seed, self.device, tempfile.mkdtemp(dir=self.folder))

    def _model(self, workload: Workload, problems: list[Problem]) -> str:
        if workload.model not in RANDOM_MODELS:
            return workload.model
        folder = self.folder / _digest((workload.model, workload.mean_length, workload.problems))
        if not folder.exists():
            texts = [INSTRUCTION, *(problem.question for problem in problems)]
            save_random_model(folder, RANDOM_MODELS[workload.model], workload.mean_length, texts, self.device)
        return str(folder)

    def measure(self, job: Job, labels: tuple[str, str], seconds: float | None) -> Run:
        torch.cuda.empty_cache()
        steps, trained_weights = run_alone(job, seconds)
        timed = steps[job.warm_up :]
        groups = [(len(p), lengths) for step in timed for p, lengths in zip(step.prompts, step.lengths, strict=True)]
        config = transformers.AutoConfig.from_pretrained(job.model)
        return Run(
            *labels,
            seed=job.seed,
            settings=asdict(job.workload),
            trained_weights=trained_weights,
            first_prompts=_digest(steps[0].prompts),
            steps=len(timed),
            groups=groups,
            seconds=sum(step.seconds for step in timed),
            stages={name: sum(step.stages.get(name, 0) for step in timed) for name in timed[0].stages},
            peak_bytes=max(step.peak_bytes for step in steps),
            flops=needed_flops(config, job.workload, groups, trains=job.trainer not in SAMPLERS),
            matrix_rate=self.rate,
            first_peak_bytes=steps[0].peak_bytes,
        )


def _problems(source: str) -> list[Problem]:
    if source == "generated":
        return generate_problems(training=True)
    from lit_reason.data.sources import read_problems  # it needs packages that a borrowed GPU machine may lack

    return read_problems(source, training=True).problems


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
