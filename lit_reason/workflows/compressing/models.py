"""Loading the models that a `compress` evaluates after training: the starting one, and the exported one."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from lit_reason.compression import candidate
from lit_reason.compression.hardware import fits_unquantised
from lit_reason.errors import UserError
from lit_reason.exporting.exporter import at_strength
from lit_reason.llm import LLM
from lit_reason.ranks import Ranks
from lit_reason.sampling.builtin import BuiltinSampler
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.evaluation import read_evaluation
from lit_reason.workflows.compressing.job import Job, free_memory


def is_evaluated(folder: Path) -> bool:
    """Every rank calls it."""

    def is_finished() -> bool:
        with suppress(UserError):
            return bool(read_evaluation(folder))
        return False

    return Ranks.on_first(is_finished)


def export(job: Job, checkpoint: Path, strength: float) -> None:
    """Make it the folder's candidate, unless it is already."""
    free_memory()  # the export loads the model again
    Ranks.on_first_slowly(lambda: candidate.export_candidate(job.folder, job.state, checkpoint, strength))


def export_fits(job: Job) -> bool:
    """A model that was trained in 4 bits may be too large for the device in bfloat16."""
    run = job.planned_run()
    return fits_unquantised(run) or not (run.policy.nf4 or run.source.quantisation.get("load_in_4bit"))


@contextmanager
def starting(job: Job) -> Iterator[LLM]:
    free_memory()
    with job.machine.running(job.starting_model(), job.config.task, job.folder.path) as llm:
        yield llm


@contextmanager
def exported(job: Job, checkpoint: Path, strength: float) -> Iterator[LLM]:
    """The candidate that `export` has made of these. If that does not fit, its adapter on the 4-bit base."""
    if export_fits(job):
        free_memory()
        with job.machine.running(_candidate(job, checkpoint), job.config.task, job.folder.path) as llm:
            yield llm
        return
    with starting(job) as llm:
        with at_strength(llm.policy, strength):
            llm = llm.trained(checkpoint)
        yield llm if strength == 1 else replace(llm, made_by=llm.made_by | {"strength": str(strength)})


def _candidate(job: Job, checkpoint: Path) -> LLM:
    """It loads the candidate's files, and its evaluations name the run and the step that those came from."""
    config = job.config
    # A new adapter changes nothing, and a CPU's fused layers need one. A server would be sent only that adapter.
    fused = job.machine.device.type == "cpu" and isinstance(config.sampler, BuiltinSampler)
    policy = replace(config.policy, nf4=False, lora_rank=config.policy.lora_rank if fused else 0)
    llm = config.changed("policy", **asdict(policy) | {"name": str(job.folder.candidate)}).open_llm()
    return replace(llm, settings=policy, checkpoint=checkpoint, step=read_checkpoint(checkpoint)["global_step"])
