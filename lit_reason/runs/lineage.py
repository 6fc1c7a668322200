"""What a model's weights came from: the part of a checkpoint that is neither weights nor optimiser."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from lightning.pytorch import Callback

from lit_reason.data.datamodule import ProblemDataModule
from lit_reason.data.holdout import Holdout
from lit_reason.llm import LLM
from lit_reason.ranks import Ranks
from lit_reason.runs.changes import outdated_callbacks, require_same_weights, stored_holdout, warn_of_changes
from lit_reason.step import fingerprints
from lit_reason.storage.checkpoint_file import read_checkpoint
from lit_reason.storage.migrate import stored_config, stored_place
from lit_reason.storage.trust import is_own, remember
from lit_reason.tasks.choosing import stored_settings


@dataclass(frozen=True)
class Lineage:
    holdout: Holdout | None = None  # the split that the weights were trained under
    made_by: dict[str, str] = field(default_factory=dict)  # the fingerprints of that training
    # Of a training in this process. A later `validate` may bring other data and settings.
    data: ProblemDataModule | None = None
    config: dict[str, Any] | None = None

    @classmethod
    def of_training(
        cls, llm: LLM, data: ProblemDataModule, own_parts: Mapping[str, str], config: dict[str, Any]
    ) -> Self:
        collector = llm.collector(data.task, data.tasks)
        sets = [*data.train_sets.values(), *data.eval_sets.values()]
        made_by = {
            **llm.made_by,
            **fingerprints.of_task_code(sets, collector),
            **own_parts,
            "task": fingerprints.task_descriptions(sets, collector),
            "training problems": fingerprints.of_problems(data.train_sets, collector),
            "validation problems": fingerprints.of_problems(data.eval_sets, collector),
        }
        return cls(data.holdout, made_by, data, config)

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any], path: Any, llm: LLM, warn: bool) -> Self:
        """Refuse other starting weights, and if `warn` is set, name what else has changed."""
        made_by = checkpoint.get("made_by", {})
        require_same_weights(stored_config(checkpoint), made_by, str(llm.settings.name), llm.made_by)
        if warn:
            warn_of_changes(made_by, llm.made_by)
        return cls(stored_holdout(checkpoint, path), made_by)

    def to_store(self, llm: LLM, data: ProblemDataModule, config: dict[str, Any]) -> dict[str, Any]:
        data = self.data or data
        task = next((data.tasks[own[0].source] for own in data.train_sets.values()), data.task)
        config = self.config or config
        if is_own(config):  # `predict` and `export` put this task in the place of the config's
            remember(config | {"task": stored_settings(task)})
        return {
            "task": stored_settings(task),
            "config": yaml.safe_dump(config, sort_keys=False),
            "made_by": llm.made_by | self.made_by,
            "holdout": self.holdout and asdict(self.holdout),
            "place": data.place(llm.step),
        }

    def resume(self, checkpoint: dict[str, Any], callbacks: Iterable[Callback]) -> None:
        """Go on from the checkpoint's place in the data, without the state of the callbacks that a change outdates."""
        assert self.data and self.config
        config = self.config
        self.data.origin = checkpoint["global_step"], stored_place(checkpoint)
        outdated = Ranks.on_first(lambda: outdated_callbacks(checkpoint, config, self.made_by))
        for callback in callbacks:
            if isinstance(callback, outdated):
                callback.load_state_dict({})
                checkpoint["callbacks"].pop(callback.state_key, None)


def restored(llm: LLM, checkpoint: Path | None, data: ProblemDataModule) -> LLM:
    """A loaded model with a checkpoint's weights. The data holds out what the checkpoint's run did."""
    if checkpoint:
        data.keep_split(Lineage.read(read_checkpoint(checkpoint), checkpoint, llm, warn=True).holdout)
    return llm.trained(checkpoint)
