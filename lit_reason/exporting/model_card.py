"""The export's README: where the model came from, how to prompt it, and only figures that were measured."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lit_reason.analysis.comparison import Comparison, compare, comparison_text
from lit_reason.analysis.folders import compare_compressed, holds_compress, judged_strength
from lit_reason.analysis.metrics import summary_text
from lit_reason.analysis.verdict import DEFAULT_MARGIN, Outcome, overruled
from lit_reason.analysis.wording import counted, describe_protocol
from lit_reason.errors import UserError
from lit_reason.exporting.fidelity import Fidelity
from lit_reason.exporting.serving import OLLAMA_URL, OWN_TASK, QUESTION, Serving
from lit_reason.exporting.trained import Trained
from lit_reason.storage.settings_file import SETTINGS_FILE
from lit_reason.terminal import printable

_NOTES = {
    "llama.cpp": "The converter is in llama.cpp's source, so give its path on your machine.",
    "Ollama": f"Ollama listens at {OLLAMA_URL}. The Modelfile's template takes no tools.",
}


def model_card(trained: Trained, fidelity: Fidelity, adapter: bool, dtype: str) -> str:
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    is_local = Path(trained.source.base).is_dir()
    header |= {} if is_local else {"base_model": trained.source.base}
    kind = "A LoRA adapter" if adapter else "A whole model"
    quantised = "Load its base in NF4." if adapter else "Its weights are the dequantised ones, with the adapter added."
    serving = Serving(trained, "BASE" if is_local else None)  # a relative path would not hold in this folder
    sections = [
        f"---\n{yaml.safe_dump(header | {'tags': ['lit-reason']})}---",
        f"# {serving.name}",
        f"{kind} in {dtype}, after {counted(trained.step, 'step')} of training with lit-reason to spend fewer tokens."
        + (f" It holds {trained.strength:g} times the trained change." if trained.strength != 1 else "")
        + (f" It was trained on a base in 4 bits. {quantised}" if trained.settings.nf4 else ""),
        "## Results",
        *_results(trained),
        "## Serving",
        *_serving(serving, adapter),
        "## Prompt",
        "It was trained on prompts of this form. `generation_config.json` holds its sampling settings and stop tokens.",
        _as_text(trained.encoder.render(trained.chat(QUESTION))),
        "To measure it on your own problems, with this folder as MODEL:",
        _as_text(f"lit-reason validate --config MODEL/{SETTINGS_FILE} --policy.name=MODEL --data.val=FILE"),
        "To answer questions with this prompt:",
        _as_text("lit-reason predict --policy.name=MODEL --data.predict=FILE"),
        "## Training",
        _as_text(yaml.safe_dump(_method(trained.config), sort_keys=False)),
        "## Export check",
        " ".join(fidelity.lines()),
    ]
    return "\n\n".join(sections) + "\n"


def _serving(serving: Serving, adapter: bool) -> list[str]:
    sections = serving.sections(Path(), adapter, Path("RUN"), Path("ADAPTER"))
    if not sections:
        return ["vLLM cannot serve this adapter as it was trained. Export the run again without `--adapter`."]
    parts = ["Run these in this folder. RUN stands for what was exported: a folder of `compress`, or a checkpoint."]
    if serving.base and serving.vllm_adapter(Path()):
        parts[0] += " BASE stands for the starting model's folder."
    for title, lines in sections.items():
        parts += [f"### {title}", *([_NOTES[title]] if title in _NOTES else []), _as_text("\n".join(lines), "sh")]
    wording = "It learned under this wording, so keep it. " if serving.is_worded else ""
    if serving.trained.has_own_task_class:
        wording += f"{OWN_TASK} "
    return [
        *parts,
        "### Asking it",
        f"{wording}A chat of your own goes as it did in training, with its system message and earlier turns.",
        _as_text(serving.request(), "sh"),
        "Quantising changes a model. If RUN is a folder of `compress`, this repeats its verdict on the server:",
        _as_text(serving.verification(Path("RUN")), "sh"),
    ]


def _results(trained: Trained) -> list[str]:
    """A step that was chosen on the validation set gets no verdict of "shown" from that set."""
    before, after = trained.before, trained.after
    run = trained.checkpoint.resolve().parent.parent
    is_compressed = run.name == "fit" and holds_compress(run.parent)
    if is_compressed and (judged := _judged(run.parent, trained)):
        where = "The verdict of `compress`, on problems that had no part in training or in choosing this step"
        parts = [f"{where}: {describe_protocol(judged.tuned.settings)}."]
        if judged.tuned.settings.made_by.get("weights") == judged.base.settings.made_by.get("weights"):
            parts.append("It judged the checkpoint and not an export, so evaluate these files where you serve them.")
        return [*parts, _comparison_block(judged)]
    if after is None:
        what = "this step" if trained.strength == 1 else "this step at this strength"
        return [f"No evaluation of {what} was found, so nothing is claimed for its accuracy or its tokens."]
    parts = [f"The run's own validation of the trained policy: {describe_protocol(after.settings)}."]
    if is_best := trained.checkpoint.stem == "best":
        parts.append("This step was chosen as the best on these same problems, so the figures flatter it.")
    if before is None or not trained.step:
        return [*parts, _as_text(summary_text(after))]
    try:
        result = compare(before, after, trained.config.get("margin", DEFAULT_MARGIN))
    except UserError:  # the run was resumed with other validation problems
        return [*parts, _as_text(summary_text(after))]
    if (is_best or is_compressed) and result.verdict.outcome is Outcome.SHOWN:
        finding = "this step was not judged on a test set"
        result = replace(result, verdict=overruled(result.verdict, finding, "To settle it, evaluate it on one."))
    return [*parts, _comparison_block(result)]


def _judged(folder: Path, trained: Trained) -> Comparison | None:
    with suppress(UserError):  # judging has not ended
        result = compare_compressed(folder)
        is_this = (result.tuned.settings.step, judged_strength(folder)) == (trained.step, trained.strength)
        return result if is_this else None
    return None


def _comparison_block(result: Comparison) -> str:
    """A card may be published, so it shows no question and no folder of the user's."""
    return _as_text(comparison_text(result, None, 0, public=True).replace(f"{result.tuned.folder.parents[1]}/", ""))


def _method(config: dict[str, Any]) -> dict[str, Any]:
    data = {name: config["data"][name] for name in ("train", "problems_per_prompt", "prompts_per_step")}
    groups = ("task", "budget", "rollout", "reward", "pass_ratio", "loss", "optim", "seed_everything")
    methods = {"methods": config["methods"]} if config.get("methods") else {}
    return {"policy": config["policy"], "data": data, **methods, **{name: config[name] for name in groups}}


def _as_text(text: str, language: str = "text") -> str:
    """A code block that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"
