"""Hub data sets, `save_to_disk` folders and rows in memory. `datasets` is slow to import, and so is imported late."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from lit_reason.data.arrow_tables import BATCH_ROWS, arrow_rows
from lit_reason.data.rows import MAX_COLUMNS, Row, Skipped, StandIn, Table, explained
from lit_reason.errors import require

SPLITS = ("train", "test", "validation", "valid", "val", "dev")
_CURE = "check its name, config and split, and the connection; a gated or private data set needs `hf auth login`"


def read_dataset(location: str, configs: Sequence[str | None], split: str | None, training: bool) -> Table:
    """`location` is a Hub id or a folder. Several configs take turns, so that the first K rows cover them all."""
    import datasets

    with explained(f"cannot load {location}", _CURE):
        if any((Path(location) / name).is_file() for name in ("state.json", "dataset_dict.json")):
            require(not (split and configs[0]), f"{location} has no configs: give only a split")
            loaded, split = [datasets.load_from_disk(location)], split or configs[0]
        else:
            loaded = [_load(location, config) for config in configs]
    turns = chain.from_iterable(zip_longest(*(_rows(_split(each, split, training, location)) for each in loaded)))
    return Table(enumerate((row for row in turns if row is not None), 1), pads=True)


def read_loaded(data: Any, training: bool) -> Table:
    """Rows that are already in memory: a list of dicts, a Dataset or a DatasetDict."""
    if pads := not isinstance(data, list | tuple):
        import datasets

        known = isinstance(data, datasets.Dataset | datasets.DatasetDict)
        require(known, f"a {type(data).__name__} is not a source: give a name, a path, a Dataset or a list of dicts")
        data = _rows(_split(data, None, training, "the DatasetDict"))
    rows = (
        (number, {str(name): row[name] for name in row}) if isinstance(row, Mapping) else Skipped(number, "not a dict")
        for number, row in enumerate(data, 1)
    )
    return Table(rows, pads=pads)


def _load(location: str, config: str | None) -> Any:
    """pandas, which reads a CSV data set, would make 025 a number. We read one as text, in a cache of its own."""
    import datasets

    with suppress(ConnectionError):  # without the Hub, a CSV data set may still be in that cache
        if datasets.load_dataset_builder(location, config).info.builder_name != "csv":
            return datasets.load_dataset(location, config)
    cache = f"{datasets.config.HF_DATASETS_CACHE}/lit-reason-text"
    builder = datasets.load_dataset_builder(location, config, cache_dir=cache)
    builder.config.na_filter, builder.config.converters = False, dict.fromkeys(range(MAX_COLUMNS), str)
    builder.info.features = None  # the data set's card may list the retyped columns
    builder.download_and_prepare()
    return builder.as_dataset()


def _split(loaded: Any, split: str | None, training: bool, location: str) -> Any:
    splits = loaded if isinstance(loaded, dict) else {loaded.split or "train": loaded}
    names = list(map(str, splits))
    if split is None:
        usual = [name for name in (SPLITS[:1] if training else SPLITS[1:]) if name in names]
        require(usual or len(names) == 1, f"{location} has several splits ({', '.join(names)}): choose one with ::NAME")
        split = (usual or names)[0]
    require(split in names, f"{location} has no split {split!r}: its splits are {', '.join(names)}")
    return splits[split]


def _rows(dataset: Any) -> Iterator[Row]:
    if dataset.format["type"] == "custom":  # `with_transform` makes its rows as they are asked for
        yield from dataset
        return
    features = dataset.features
    labels = {name: dict(enumerate(kind.names)) for name, kind in features.items() if hasattr(kind, "names")}
    json = [name for name in features if "Json(" in repr(features[name])]  # Arrow holds these as text
    for row in arrow_rows(dataset.with_format("arrow").iter(BATCH_ROWS)):
        row |= features.decode_example({name: row[name] for name in json})
        yield row | {name: StandIn(names.get(row[name], ""), row[name]) for name, names in labels.items()}
