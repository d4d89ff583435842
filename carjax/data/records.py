"""Random access to the shards of a prepared TensorFlow data set, without TensorFlow.

A photo in a shard is named `SHARD#POSITION`. The position is a record's index in an ArrayRecord
file, and its byte offset in a TFRecord file.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RECORD = re.compile(r"(.*\.(?:array_record|tfrecord)-\d+-of-\d+)#(\d+)")
OFFSET = "reader_offset"  # The state of Grain's TFRecord iterator.


def parse_record(image: str) -> tuple[Path, int] | None:
    """Returns the shard and the position that an image's name gives, or None for a plain file."""
    match = RECORD.fullmatch(image) if "#" in image else None
    return (Path(match[1]), int(match[2])) if match else None


def read_record(shard: Path, position: int) -> bytes:
    """Returns one serialized example."""
    source = _open(shard, shard.stat().st_mtime_ns)
    if ".array_record" in shard.name:
        return source[position]
    records = iter(source)
    records.set_state({OFFSET: position})
    return next(records)


def all_records(shard: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the position and the bytes of each serialized example in a shard."""
    records = iter(_open(shard, shard.stat().st_mtime_ns))
    if ".array_record" in shard.name:
        yield from enumerate(records)
        return
    position = 0
    for record in records:
        yield position, record
        position = records.get_state()[OFFSET]


def fields_of(record: bytes) -> dict[str, Any]:
    """Returns the fields of a serialized example, each as a list."""
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    return {
        name: getattr(field, field.WhichOneof("kind") or "int64_list").value
        for name, field in Example.FromString(record).features.feature.items()
    }


@functools.lru_cache(maxsize=512)
def _open(shard: Path, modified: int) -> Any:
    """Returns Grain's source for a shard. `modified` is in the key, so a changed file reopens."""
    import grain  # Imported late, since it is slow and prediction seldom needs it.

    if ".array_record" in shard.name:
        return grain.sources.ArrayRecordDataSource(str(shard))
    return grain.experimental.TFRecordIterDataset(str(shard))
