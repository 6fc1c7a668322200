"""Python's and NumPy's global random generators, of which each episode with an environment has its own.

Episodes run at once. With one generator for all, the task that a `reset` draws would depend on what others drew.
"""

import functools
import gc
import os
import random
import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any, cast

import numpy as np

Generators = dict[str, Any]  # by the name of the module whose functions they serve

_KINDS: dict[ModuleType, type] = {random: random.Random, np.random: np.random.RandomState}
_GLOBAL = {
    (module.__name__, name): getattr(module, name)
    for module, kind in _KINDS.items()
    for name in module.__all__
    if hasattr(kind, name)
}
# The objects behind those functions, which SciPy and networkx draw from directly.
_BEHIND = {module.__name__: cast(Any, module.randint).__self__ for module in _KINDS}
_own = ContextVar[Generators | None]("generators", default=None)


def seeded_generators(seed: int) -> Generators:
    _redirect_draws()
    return {"random": random.Random(seed), "numpy.random": np.random.RandomState(seed % 2**32)}


def draw_from(generators: Generators | None) -> None:
    """In this thread and the tasks that it starts. None is the global ones."""
    _own.set(generators)


def _draw(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    own = _own.get()
    return (getattr(own[module], name) if own else _GLOBAL[module, name])(*args, **kwargs)


def _stand_in(module: ModuleType) -> object:
    def attribute(_: object, name: str) -> Any:
        return getattr((_own.get() or _BEHIND)[module.__name__], name)

    kind: Any = type("StandIn", (_KINDS[module],), {"__getattribute__": attribute})
    return kind.__new__(kind)


@functools.cache
def _redirect_draws() -> None:
    """In every module, as one may have run `from random import choice` already."""
    redirected: dict[int, object] = {id(each): functools.partial(_draw, *place) for place, each in _GLOBAL.items()}
    redirected |= {id(_BEHIND[module.__name__]): _stand_in(module) for module in _KINDS}
    holders = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    # Each of SciPy's distributions has taken the object already, also one that the user has frozen.
    of_scipy = (each for each in gc.get_objects() if "scipy.stats" in str(getattr(type(each), "__module__", "")))
    holders += [each for each in of_scipy if "_random_state" in getattr(each, "__dict__", ())]
    for holder in holders:
        names = object.__getattribute__(holder, "__dict__")  # `vars` would load a lazy module
        names.update({name: redirected[id(each)] for name, each in names.copy().items() if id(each) in redirected})
    os.register_at_fork(after_in_child=lambda: draw_from(None))  # or all forks would draw alike
