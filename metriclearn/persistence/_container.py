"""Read and write the bytes of a file: a header, a JSON manifest, raw arrays and a checksum."""

import hashlib
import json
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from metriclearn._files import replacing
from metriclearn._typing import Array
from metriclearn.persistence._migrations import VERSION

MAGIC = b"metriclearn\0"
# The magic, the version, the manifest's length and the file's length. Their CRC-32 follows.
_FIELDS = struct.Struct("<12sIQQ")
_HEADER_BYTES, _DIGEST_BYTES = _FIELDS.size + 4, 32
DTYPES = (
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
)


def _header(version: int, n_manifest: int, n_file: int) -> bytes:
    fields = _FIELDS.pack(MAGIC, version, n_manifest, n_file)
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def write_container(path: Path, root: Any, arrays: list[Array]) -> None:
    # BLAS rounds differently in the two orders, so each array keeps its own.
    orders = ["F" if np.isfortran(array) else "C" for array in arrays]
    listing = [
        {"dtype": array.dtype.name, "shape": array.shape, "order": order}
        for array, order in zip(arrays, orders, strict=True)
    ]
    manifest = json.dumps({"arrays": listing, "root": root}, allow_nan=False).encode()
    n_file = _HEADER_BYTES + len(manifest) + sum(array.nbytes for array in arrays) + _DIGEST_BYTES
    digest = hashlib.sha256(opening := _header(VERSION, len(manifest), n_file) + manifest)
    with replacing(path) as file:
        file.write(opening)
        for array in arrays:
            content = array.ravel("A").astype(array.dtype.newbyteorder("<"), copy=False).data
            digest.update(content)
            file.write(content)
        file.write(digest.digest())


def _read_header(file: BinaryIO, path: Path) -> tuple[bytes, int, int, int]:
    """Return the header, the version, and the lengths of the manifest and of the arrays."""
    header, size = file.read(_HEADER_BYTES), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ValueError(f"{path} is not a metriclearn file.")
    if len(header) < _HEADER_BYTES:
        raise ValueError(f"{path} is cut short (truncated): it has only {size} bytes.")
    _, version, n_manifest, n_file = _FIELDS.unpack(header[:-4])
    if header != _header(version, n_manifest, n_file) or version == 0:
        raise ValueError(f"{path} is corrupted: its header is damaged.")
    if version > VERSION:
        raise ValueError(
            f"{path} is from a newer metriclearn: it has format version {version}, and this "
            f"release reads up to {VERSION}. Upgrade metriclearn."
        )
    if size < n_file:
        raise ValueError(f"{path} is cut short (truncated): it has {size:,} of {n_file:,} bytes.")
    n_payload = n_file - _HEADER_BYTES - n_manifest - _DIGEST_BYTES
    if size > n_file or n_payload < 0:
        raise ValueError(f"{path} is corrupted: its length is not the declared one.")
    return header, version, n_manifest, n_payload


def _allocate(listing: Any, n_payload: int) -> list[Array]:
    """Allocate the listed arrays, but only if the file really holds that many bytes."""
    layouts = [
        (DTYPES[DTYPES.index(entry["dtype"])], entry["shape"], entry["order"]) for entry in listing
    ]
    if any(type(side) is not int or side < 0 for _, shape, _ in layouts for side in shape):
        raise ValueError("an array has an invalid shape")
    declared = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape, _ in layouts)
    if declared != n_payload:
        raise ValueError(f"it declares {declared:,} bytes of arrays, and holds {n_payload:,}")
    return [
        np.empty(shape, np.dtype(dtype).newbyteorder("<"), order) for dtype, shape, order in layouts
    ]


def read_container(path: Path) -> tuple[int, Any, list[Array]]:
    """Return a file's version, its root value and its arrays."""
    with path.open("rb") as file:
        header, version, n_manifest, n_payload = _read_header(file, path)
        text = file.read(n_manifest)
        try:
            manifest = json.loads(text)
            root, arrays = manifest["root"], _allocate(manifest["arrays"], n_payload)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is corrupted: its manifest is invalid ({error}).") from error
        digest = hashlib.sha256(header + text)
        for array in arrays:
            file.readinto(array.ravel("A").data)
            digest.update(array.ravel("A").data)
        if file.read() != digest.digest():
            raise ValueError(f"{path} is corrupted: its checksum does not match.")
    return version, root, [array.astype(array.dtype.name, copy=False) for array in arrays]
