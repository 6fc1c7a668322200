"""Which hardware recipes `compress` puts under the user's own settings."""

from collections.abc import Callable, Collection

RECIPES = ("cpu", "lora", "qlora", "fsdp")
Recipes = tuple[str, ...]


def pick_recipes(gpus: int, named: Collection[str], shortfall: Callable[[Recipes], str | None]) -> tuple[Recipes, str]:
    """The recipes, and why. `named` are those that the user gave, and `shortfall` says why a choice does not fit."""
    if not gpus:
        return ("cpu",), "the run uses no GPU"
    if named:
        return (), "you chose it"
    # Sharding comes before 4-bit weights, since it leaves the model as it is.
    choices: list[Recipes] = [(kind, *more) for kind in ("lora", "qlora") for more in [(), ("fsdp",)][: 1 + (gpus > 1)]]
    if not (plain := shortfall(choices[0])):
        return choices[0], "it fits the GPU's memory by our estimate"
    for recipes in choices[1:]:
        if not shortfall(recipes):
            return recipes, f"with lora alone, {plain}"
    return choices[-1], "nothing fits by our estimate, and this needs the least memory"
