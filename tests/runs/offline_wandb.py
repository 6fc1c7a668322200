"""W&B on a machine with no account, and reading back what it logged."""

import json
import os
import select
import socket
import struct
from contextlib import contextmanager
from dataclasses import dataclass, field

import wandb
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7  # a .wandb file is a LevelDB log


@contextmanager
def no_account(monkeypatch, home):
    """W&B's server is a socket of our own, and nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(home / name.lower()))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.chdir(home)
        try:
            yield
        finally:
            wandb.teardown()
        assert not select.select([server], [], [], 0)[0]


@dataclass
class Logged:
    id: str = ""
    project: str = ""
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)  # the last of each name

    def series(self, name):
        return {row["trainer/global_step"]: row[name] for row in self.history if name in row}


def read_offline_runs(run_folder):
    """Oldest first."""
    files = run_folder.glob("wandb/offline-run-*/*.wandb")
    return [_read(file) for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]


def _read(file):
    logged = Logged()
    for record in _records(file.read_bytes()):
        if record.HasField("run"):
            logged.id, logged.project = record.run.run_id, record.run.project
        if record.HasField("exit"):
            logged.exit_code = record.exit.exit_code
        logged.config |= _values([*record.run.config.update, *record.config.update])
        logged.history += [_values(record.history.item)] if record.HasField("history") else []
    for row in logged.history:
        for name in (name for name in row if name.endswith(".path")):
            table = json.loads((file.parent / "files" / row[name]).read_text())
            rows = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
            logged.tables[name.removesuffix(".path")] = rows
    return logged


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    place, pieces = _HEADER, b""
    while place + _HEADER <= len(data):
        if (left := -place % _BLOCK) and left < _HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + _HEADER : place + _HEADER + length]
        place += _HEADER + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
