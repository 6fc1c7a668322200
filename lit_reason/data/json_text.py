"""A cell that was read from any table, as JSON again."""

import json
import math
from typing import Any

from lit_reason.data.json_files import WrittenNumber


def json_text(value: Any) -> str:
    """A number keeps its digits. JSON has no NaN, which is how pandas writes an empty cell, and no infinity."""
    if isinstance(value, WrittenNumber):
        return value.digits
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(name))}: {json_text(inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null" if math.isnan(value) else f'"{value}"'
    return json.dumps(value if value is None or isinstance(value, str | int | float) else str(value))
