"""Has Orbax end each chunk that it writes with a CRC-32C.

It is a standard codec of Zarr 3, named in the array's own metadata, so every reader checks it:
MaxText's Orbax too. This can go when Orbax has an option for it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def writing_checksums() -> Iterator[None]:
    from orbax.checkpoint._src.serialization import tensorstore_utils

    build = tensorstore_utils._build_zarr3_metadata

    def with_checksum(*args: Any, **kwargs: Any) -> Any:
        metadata = build(*args, **kwargs)
        (sharding,) = metadata["codecs"]
        sharding["configuration"]["codecs"].append({"name": "crc32c"})
        return metadata

    with mock.patch.object(tensorstore_utils, "_build_zarr3_metadata", with_checksum):
        yield
