"""Split the four MAWPS files of Qwen2.5-Math's evaluation data for the word-problem result in docs/study.md.

    python scripts/split_mawps.py FOLDER_WITH_THE_FILES runs/mawps

Many problems retell one story with other names and numbers. All tellings of a story stay on one side, and only one
telling of a held-out story is used.
"""

import json
import re
import sys
from pathlib import Path

from lit_reason.seeds import derive_seed

FILES = ("singleop", "addsub", "singleeq", "multiarith")
HELD_OUT_PER_FILE, VALIDATED_PER_FILE = 50, 12


def story(question: str) -> str:
    """Its words, without numbers, names and other words that start with a capital."""
    return " ".join(re.findall(r"\b[a-z]+\b", question))


def main(source: Path, output: Path) -> None:
    stories: dict[str, list[dict[str, str]]] = {}
    for name in FILES:
        for line in (source / f"mawps_{name}.jsonl").read_text().splitlines():
            row = json.loads(line)
            telling = {"question": row["input"].strip(), "answer": f"{float(row['target']):.10g}", "file": name}
            stories.setdefault(story(row["input"]), []).append(telling)
    shuffled = sorted(stories, key=derive_seed)
    by_file = [[key for key in shuffled if stories[key][0]["file"] == name] for name in FILES]
    held = {key for keys in by_file for key in keys[:HELD_OUT_PER_FILE]}
    val = {key for keys in by_file for key in keys[HELD_OUT_PER_FILE:][:VALIDATED_PER_FILE]}
    train = {row["question"]: row for key in shuffled if key not in held | val for row in stories[key]}
    sets = {name: [stories[k][0] for k in shuffled if k in keys] for name, keys in (("val", val), ("held_out", held))}
    output.mkdir(parents=True, exist_ok=True)
    for name, rows in (sets | {"train": list(train.values())}).items():
        (output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{len(rows)} problems in {output / name}.jsonl")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
