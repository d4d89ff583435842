"""Random access to the shards of a prepared TensorFlow data set. A photo there is `SHARD#PLACE`."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RECORD = re.compile(r"(.*\.(?:array_record|tfrecord)-\d+-of-\d+)#(\d+)")
# A TFRecord is its length, a checksum, the bytes and another checksum.
LENGTH_BYTES, CHECKSUM_BYTES = 8, 4


def parse_record(image: str) -> tuple[Path, int] | None:
    match = RECORD.fullmatch(image) if "#" in image else None
    return (Path(match[1]), int(match[2])) if match else None


def read_record(shard: Path, place: int) -> bytes:
    """`place` is a record's number in an ArrayRecord, and its offset in a TFRecord file."""
    if ".array_record" in shard.name:
        return _array_record(shard).read([place])[0]
    with shard.open("rb") as file:
        file.seek(place)
        length = int.from_bytes(file.read(LENGTH_BYTES + CHECKSUM_BYTES)[:LENGTH_BYTES], "little")
        return file.read(length)


def all_records(shard: Path) -> Iterator[tuple[int, bytes]]:
    if ".array_record" in shard.name:
        places = range(_array_record(shard).num_records())
        yield from ((place, read_record(shard, place)) for place in places)
        return
    place, size = 0, shard.stat().st_size
    while place < size:
        yield place, (record := read_record(shard, place))
        place += LENGTH_BYTES + len(record) + 2 * CHECKSUM_BYTES


def fields_of(record: bytes) -> dict[str, Any]:
    """The fields of a serialized example, each as a list."""
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    return {
        name: getattr(field, field.WhichOneof("kind") or "int64_list").value
        for name, field in Example.FromString(record).features.feature.items()
    }


def _array_record(shard: Path) -> Any:
    return _open_reader(shard, shard.stat().st_mtime_ns)


@functools.lru_cache(maxsize=512)
def _open_reader(shard: Path, modified: int) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    return ArrayRecordReader(str(shard), "readahead_buffer_size:0")
