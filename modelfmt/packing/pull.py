"""`modelfmt.pull`: an exact copy of a container, for which only what is new is fetched.

Apart from its header and its padding, a container is a series of *pieces*: its segments, its
superseded metadata and its metadata. Each has a digest, so it does not matter where its bytes come
from. The header holds the metadata's digest, and the metadata holds the digests of the rest.

The copy grows in a partial file beside the output, with each piece at its final offset. A piece is
looked for first in that file, since an interrupted pull may have left it there. Next come the
*seeds*, which are the present output and the other local files. A piece that none of them has is
fetched. The header is written last, so that no reader takes an unfinished copy for a container.
"""

from __future__ import annotations

import errno
import os
import shutil
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, BinaryIO, NamedTuple

from blake3 import blake3

from modelfmt.container.header import MAX_LENGTH, Header, decode_header, looks_like_container
from modelfmt.container.indexes import METADATA, Segment
from modelfmt.container.keys import Keys, trusted_keys
from modelfmt.container.reader import Container
from modelfmt.container.workers import digest_of_blocks
from modelfmt.errors import (
    DamagedFileError,
    ModelError,
    UnsupportedFileError,
    UsageError,
    describe_error,
    in_file,
    warn,
)
from modelfmt.loading.container_store import ContainerStore
from modelfmt.loading.store import Progress
from modelfmt.model.values import result_to_json
from modelfmt.packing.safeguards import require_replaceable
from modelfmt.wire.atomic import partial_path, resumable_write
from modelfmt.wire.locations import Buffer, Location, PathLike, display_name, is_same_file, is_url
from modelfmt.wire.remote.download import Download
from modelfmt.wire.source import Extent, FileSource, LocalSource, Source
from modelfmt.wire.text import refuse_failed_download
from modelfmt.wording import format_size

# The gap between two missing pieces is fetched with them, to save a request, if it is small.
_FREE_GAP_BYTES = 256  # A request's own headers are longer, so skipping this would save nothing.
_MAX_GAP_BYTES = 64 << 10
_GAP_BUDGET = 0.01  # The larger gaps may add this share to the bytes that must be fetched.
_BATCH_PIECES = 1 << 15  # Requests are planned for so many pieces at a time, to bound memory.

# Until the header is written, its place holds a bookmark: the digest and the offset of the piece
# that is being fetched, and the number of its bytes that have arrived.
_BOOKMARK = struct.Struct("<32sQQ")

# A seed that cannot be read does not stop a pull. Its bytes end early, and so fail their digest.
_SEED_ERRORS = (ModelError, OSError)
_Read = Callable[[], Iterator[Buffer]]

_PULL, _VERIFY = "pull", "verify"  # These are the stages that can take long.
_Watch = Callable[[str], AbstractContextManager[Progress | None]]


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """The result of `pull`.

    Attributes:
        file: The path of the copy.
        size: Its length in bytes.
        content_digest: The digest that stands for its content, in hexadecimal, as `verify` gives.
        changed: False if the file was already identical, and was left alone.
        fetched_bytes: The bytes that came from the URL.
        reused_bytes: The bytes that came from local files, or from an interrupted pull.
    """

    file: str
    size: int
    content_digest: str
    changed: bool
    fetched_bytes: int
    reused_bytes: int

    def to_json(self) -> dict[str, Any]:
        """Return what `modelfmt pull --json` prints."""
        return result_to_json(self)


def pull(
    url: Location,
    output: PathLike,
    *,
    reuse: PathLike | Iterable[PathLike] = (),
    key: Keys | None = None,
    progress: Progress | None = None,
) -> Pulled:
    """Make an exact copy of a container, fetching only the segments that no local file has.

    `output` is replaced only when the whole copy is verified. After a failure or a kill, the same
    call goes on from where it stopped. If the server says that the file has changed meanwhile, the
    pull starts again, once.

    Args:
        url: The container's URL, or its path.
        output: The path of the copy. Segments are taken from the file that is there now.
        reuse: Other local containers to take segments from, as with `--from`.
        key: A public key, or several, of which one must have signed the container. Each is the
            path of a PEM file, or the PEM itself.
        progress: Called with the bytes of the copy that are in place, and the bytes in all. It is
            not called if `output` is up to date.

    Returns:
        The bytes that were fetched and reused, and whether `output` changed.

    Raises:
        DamagedFileError: The container is damaged, or its bytes changed as they were fetched.
        SignatureError: A key was given, and none of the given keys signed the container.
        UnsupportedFileError: The file is not a container, or needs a newer release.
        ValueError: `output` is a model that is not a container, or a local file is given as a URL.
        OSError: The file cannot be fetched, it changes twice on the server, the disk has no room
            for it, or another pull is writing `output`.
    """
    others = [reuse] if isinstance(reuse, str | os.PathLike) else list(reuse)
    return pull_in_stages(
        url, output, others, key, lambda stage: nullcontext(progress if stage == _PULL else None)
    )


def pull_in_stages(
    url: Location, output: PathLike, others: Sequence[PathLike], key: Keys | None, watch: _Watch
) -> Pulled:
    """Do the work of `pull`. Each stage runs inside `watch(name)`, which yields its `Progress`."""
    keys, name = trusted_keys(key), display_name(url)
    _check_paths(url, output, others)
    with resumable_write(output) as file, in_file(name), closing(Download(url)) as download:
        try:
            return _pull_once(download, file, output, others, keys, watch)
        except OSError as error:
            if (error.errno, error.filename) != (errno.ESTALE, name):
                raise
        warn(f"{name} changed while it was being read; pulling the new version")
        download.restart()
        return _pull_once(download, file, output, others, keys, watch)


def _pull_once(
    download: Download,
    file: BinaryIO,
    output: PathLike,
    others: Sequence[PathLike],
    keys: Collection[bytes] | None,
    watch: _Watch,
) -> Pulled:
    """Complete the partial file, or empty it if the output is up to date."""
    header = _decode_header(download)
    head, size = download.head[: header.length], header.file_length
    if container := _intact_copy(output, head, keys, watch):
        file.truncate(0)
        changed, reused_bytes = False, size
    else:
        _require_replaceable(output, header)
        _require_room(file, size, output)
        copy = _PartialFile(file, size, download.name)
        # The seeds close before the rename, which Windows refuses over a file that is open.
        with _opened_seeds(output, others) as seeds, watch(_PULL) as progress:
            copier = _Copier(copy, download, seeds, progress)
            container = copier.copy_pieces(header, keys)
        with copy.discarded_if_refused():
            _verify(container, watch)
        _require_replaceable(output, header)  # The output may have changed during the download.
        copy.write(0, head)
        changed, reused_bytes = True, copier.reused_bytes
    return Pulled(
        file=os.fspath(output),
        size=size,
        content_digest=container.content_digest.hex(),
        changed=changed,
        fetched_bytes=download.fetched_bytes,
        reused_bytes=reused_bytes,
    )


def _check_paths(url: Location, output: PathLike, others: Sequence[PathLike]) -> None:
    for path in (output, *others):
        if is_url(path):
            raise UsageError(f"{display_name(path)}: only the container to copy can be a URL")
    if is_same_file(url, partial_path(output)):
        raise UsageError(f"{display_name(url)} is where the copy is made; rename it first")


def _require_replaceable(output: PathLike, header: Header) -> None:
    """Refuse to replace a model, unless it is a copy of this container with a damaged start."""
    try:
        require_replaceable(output)
    except UsageError:
        with closing(FileSource(output)) as source:
            if not _metadata_piece(header).is_in(source):
                raise


def _decode_header(download: Download) -> Header:
    if not download.head:
        raise DamagedFileError("the file is empty")
    if not looks_like_container(download.head):
        refuse_failed_download(download.head)
        raise UnsupportedFileError(
            "this is not a container; download it in another way, or make one with 'modelfmt pack'"
        )
    return decode_header(download.head, download.size)


def _intact_copy(
    path: PathLike, head: bytes, keys: Collection[bytes] | None, watch: _Watch
) -> Container | None:
    """Return the container at `path` if it has exactly this header, and is intact in every byte."""
    with suppress(ModelError, OSError), closing(FileSource(path)) as source:
        if source.head(len(head)) == head:
            container = Container(source, head, keys=keys)
            if source.size == container.header.file_length:
                _verify(container, watch)
                return container
    return None


def _verify(container: Container, watch: _Watch) -> None:
    with watch(_VERIFY) as progress:
        ContainerStore(container).require_intact(progress)


def _require_room(file: BinaryIO, size: int, output: PathLike) -> None:
    status = os.fstat(file.fileno())
    taken = status.st_size
    if sys.platform != "win32":  # The partial file has holes, which take no room yet.
        taken = 512 * status.st_blocks
    disk = shutil.disk_usage(os.path.dirname(file.name))
    if disk.total and size > taken + disk.free:  # Some network file systems state no sizes.
        cause = (
            f"the copy needs {format_size(size)}, and the disk has {format_size(disk.free)} free"
        )
        raise OSError(errno.ENOSPC, cause, os.fspath(output))


# Pieces.


class _Piece(NamedTuple):
    """A range of a container, with the digest of its bytes as they are stored."""

    offset: int
    size: int
    digest: bytes
    segment: Segment | None = None  # None for metadata.

    @property
    def end(self) -> int:
        return self.offset + self.size

    def is_in(self, source: Source) -> bool:
        """Return whether a file has these bytes at this offset."""
        blocks = source.blocks(self.offset, self.size)
        return self.end <= source.size and digest_of_blocks(blocks) == self.digest


def _metadata_piece(header: Header) -> _Piece:
    return _Piece(header.metadata_offset, header.metadata_length, header.metadata_digest)


def _superseded_pieces(container: Container) -> Iterator[_Piece]:
    return (_Piece(*entry) for entry in container.metadata.superseded)


def _segment_piece(segment: Segment) -> _Piece:
    digest = segment.encoding.stored_digest if segment.encoding else segment.digest
    return _Piece(segment.offset, segment.stored_size, digest, segment)


def _payload_pieces(container: Container) -> Iterator[_Piece]:
    """Return the pieces before the metadata, in order."""
    return chain(map(_segment_piece, container.metadata.segments), _superseded_pieces(container))


def _padding(container: Container) -> Iterator[Extent]:
    """Yield the range before each piece. Its size is negative if the piece starts too early."""
    end = container.header.length
    for piece in chain(_payload_pieces(container), [_metadata_piece(container.header)]):
        yield Extent(end, piece.offset - end)
        end = piece.end


def _require_order(container: Container) -> None:
    """Raise unless the pieces follow one another, so that writing one cannot spoil another.

    `verify` checks this too, but it can run only once the whole copy is written.
    """
    if any(gap.size < 0 for gap in _padding(container)):
        raise DamagedFileError("the segments overlap or are out of order", part=METADATA)


def _request_ends(missing: Sequence[Extent]) -> list[int]:
    """Return, for each of these ascending ranges, where the request that fetches it should end.

    The smallest gaps are bridged first, which saves the most requests for the bytes allowed.
    """
    budget = _GAP_BUDGET * sum(extent.size for extent in missing)
    gaps = [after.offset - before.end for before, after in pairwise(missing)]
    bridged = []
    for index in sorted(range(len(gaps)), key=gaps.__getitem__):
        budget -= gaps[index]
        is_free = gaps[index] <= _FREE_GAP_BYTES
        is_affordable = gaps[index] <= _MAX_GAP_BYTES and budget >= 0
        if not (is_free or is_affordable):
            break
        bridged.append(index)
    ends = [extent.end for extent in missing]
    for index in sorted(bridged, reverse=True):
        ends[index] = ends[index + 1]
    return ends


# Making the copy.


class _Copier:
    """Fills a partial file with a container's pieces, each from the cheapest place that has it."""

    def __init__(
        self,
        file: _PartialFile,
        download: Download,
        seeds: Sequence[_Seed],
        progress: Progress | None,
    ) -> None:
        self.reused_bytes = 0
        self._file = file
        self._download = download
        self._seeds = seeds
        self._progress = progress
        self._done_bytes = 0
        self._has_fetched_all = False

    def copy_pieces(self, header: Header, keys: Collection[bytes] | None) -> Container:
        """Put all but the header in place, and return the container that this makes."""
        file, head = self._file, self._download.head
        with file.discarded_if_refused(unless=file.is_resumed):
            if not self._reuse(metadata := _metadata_piece(header)):
                if not self._download.has_ranges:
                    self._fetch_all(Extent(header.length, metadata.offset - header.length))
                self._fetch([metadata])
            container = Container(file.source, head, keys=keys)
            _require_order(container)
        if self._has_unchecked_bytes:
            file.clear(_padding(container))
        missing = (piece for piece in _payload_pieces(container) if not self._reuse(piece))
        while batch := list(islice(missing, _BATCH_PIECES)):
            self._fetch(batch)
        self._advance(header.file_length)  # The header and the padding were not counted.
        return container

    @property
    def _has_unchecked_bytes(self) -> bool:
        """Whether an earlier pull, or a server that ignores Range, has left bytes in the file."""
        return self._file.is_resumed or self._has_fetched_all

    def _reuse(self, piece: _Piece) -> bool:
        """Put a piece in place without fetching it, and return whether that was possible."""
        is_in_place = self._has_unchecked_bytes and piece.is_in(self._file.source)
        if is_in_place and self._has_fetched_all:  # Its bytes were counted as they arrived.
            return True
        if not (is_in_place or self._copy_from_seed(piece)):
            return False
        self.reused_bytes += piece.size
        self._advance(piece.size)
        return True

    def _copy_from_seed(self, piece: _Piece) -> bool:
        for seed in self._seeds:
            for read in seed.candidates(piece):
                # A damaged seed must not overwrite the part of a piece that has been fetched.
                if self._file.arrived(piece) and digest_of_blocks(read()) != piece.digest:
                    continue
                if self._file.fill(piece, read()):
                    return True
        return False

    def _fetch(self, pieces: Sequence[_Piece]) -> None:
        """Fetch these ascending pieces. One that an earlier pull began goes on where it stopped."""
        starts = [self._file.arrived(piece) for piece in pieces]
        missing = [Extent(p.offset + n, p.size - n) for p, n in zip(pieces, starts, strict=True)]
        for piece, start, end in zip(pieces, starts, _request_ends(missing), strict=True):
            self._advance(start)
            # The bytes from before an interruption can be checked only together with the rest.
            # If that check fails, the whole piece is fetched again, in a request of its own.
            if start and self._fetch_piece(piece, start, end):
                self.reused_bytes += start
            elif not self._fetch_piece(piece, 0, piece.end if start else end):
                raise DamagedFileError(
                    f"the {piece.size} bytes at offset {piece.offset} do not match their digest; "
                    "the file is damaged, or it changed while it was being read"
                )

    def _fetch_piece(self, piece: _Piece, start: int, request_end: int) -> bool:
        blocks = self._download.blocks(
            Extent(piece.offset + start, piece.size - start), request_end
        )
        return self._file.fill(piece, self._bookmarked(piece, start, blocks), start)

    def _bookmarked(self, piece: _Piece, start: int, blocks: Iterable[Buffer]) -> Iterator[Buffer]:
        """Yield the same blocks, and move the bookmark on once the caller has written each."""
        arrived = start
        for block in blocks:
            yield block
            arrived += len(block)
            if len(block) < piece.size:  # A piece that arrives in one block needs no bookmark.
                self._file.set_bookmark(piece, arrived)
            self._advance(len(block))

    def _fetch_all(self, payload: Extent) -> None:
        """Keep the payload that a server without Range sends on the way to the metadata."""
        if self._seeds:
            warn(f"{self._download.name}: the server ignores Range, so the whole file is fetched")
        offset = payload.offset
        for block in self._download.blocks(payload):
            self._file.write(offset, block)
            offset += len(block)
            self._advance(len(block))
        self._has_fetched_all = True

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        if self._progress:
            total = self._file.source.size
            self._progress(min(self._done_bytes, total), total)


class _PartialFile:
    """The unfinished copy. Nothing that an earlier pull left in it counts until it is checked."""

    def __init__(self, file: BinaryIO, size: int, name: str) -> None:
        self._file = file
        file.seek(0)
        bookmark = file.read(_BOOKMARK.size)
        self.is_resumed = bool(bookmark)
        digest, offset, arrived = _BOOKMARK.unpack(bookmark.ljust(_BOOKMARK.size, b"\0"))
        self._stopped_in = (digest, offset)
        self._arrived: int = arrived
        file.truncate(size)
        self.source = LocalSource(file, name)

    def arrived(self, piece: _Piece) -> int:
        """Return how much of a piece had been fetched when an earlier pull stopped within it."""
        is_begun = (piece.digest, piece.offset) == self._stopped_in and self._arrived < piece.size
        return self._arrived if is_begun else 0

    def set_bookmark(self, piece: _Piece, arrived: int) -> None:
        self.write(0, _BOOKMARK.pack(piece.digest, piece.offset, arrived))

    def fill(self, piece: _Piece, blocks: Iterable[Buffer], start: int = 0) -> bool:
        """Write a piece's bytes from `start` on, and return whether it then has its digest."""
        hasher, offset = blake3(), piece.offset + start
        for earlier in self.source.blocks(piece.offset, start):
            hasher.update(earlier)
        for block in blocks:
            if offset + len(block) > piece.end:
                return False
            hasher.update(block)
            self.write(offset, block)
            offset += len(block)
        return offset == piece.end and hasher.digest() == piece.digest

    def write(self, offset: int, data: Buffer) -> None:
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def clear(self, extents: Iterable[Extent]) -> None:
        """Set these ranges to zero. Those that are zero already stay holes in the file."""
        for offset, size in extents:
            for block in self.source.blocks(offset, size):
                if block != (zeros := bytes(len(block))):
                    self.write(offset, zeros)
                offset += len(block)

    @contextmanager
    def discarded_if_refused(self, *, unless: bool = False) -> Iterator[None]:
        """Empty the file if the container proves bad, since its copy is not worth resuming."""
        try:
            yield
        except ModelError:
            if not unless:
                self._file.truncate(0)
            raise


# Local files to take pieces from.


@contextmanager
def _opened_seeds(output: PathLike, others: Sequence[PathLike]) -> Iterator[list[_Seed]]:
    """Open the output, if it exists, and the other files. Warn of any that cannot be used."""
    seeds = []
    with ExitStack() as cleanup:
        for path in (output, *others) if os.path.exists(output) else others:
            try:
                source = cleanup.enter_context(closing(FileSource(path)))
                if not looks_like_container(source.head(MAX_LENGTH)):
                    outcome = "; it will be replaced" if path is output else ""
                    warn(f"{source.name} is not a container, or its header is damaged{outcome}")
                seeds.append(_Seed(source))
            except _SEED_ERRORS as error:
                warn(f"{describe_error(error)}; nothing is taken from it")
        yield seeds


class _Seed:
    """A local file that may have some of the pieces. It is not trusted to have them intact."""

    def __init__(self, source: FileSource) -> None:
        self.source = source
        self._container: Container | None = None
        with suppress(ModelError):
            container = Container(source, source.head(MAX_LENGTH), verify=False)
            metadata = [*_superseded_pieces(container), _metadata_piece(container.header)]
            self._metadata_by_digest = {piece.digest: piece for piece in metadata}
            segments = enumerate(container.metadata.segments)
            self._index_by_digest = {segment.digest: index for index, segment in segments}
            self._container = container

    def candidates(self, piece: _Piece) -> list[_Read]:
        """Return the ways to read what may be a piece's bytes, with the most promising first."""
        container, segment = self._container, piece.segment
        if container is None:  # It may be this very container, truncated or with a damaged index.
            return [partial(self._stored, piece)] if piece.end <= self.source.size else []
        if segment is None:
            own = self._metadata_by_digest.get(piece.digest)
            return [partial(self._stored, own)] if own else []
        if (index := self._index_by_digest.get(segment.digest)) is None:
            return []
        own = _segment_piece(container.metadata.segments[index])
        if own.digest == piece.digest:
            return [partial(self._stored, own)]
        if segment.encoding is None:
            return [partial(_decoded, container, index)]
        # The writer compresses floats in one way and all else in another, and does not say which.
        return [partial(_encoded, container, index, segment, dtype) for dtype in ("FLOAT32", None)]

    def _stored(self, piece: _Piece) -> Iterator[Buffer]:
        with suppress(*_SEED_ERRORS):
            yield from self.source.blocks(piece.offset, piece.size)


def _decoded(container: Container, index: int) -> Iterator[Buffer]:
    with suppress(*_SEED_ERRORS):
        yield from container.segment_blocks(index)


def _encoded(
    container: Container, index: int, like: Segment, dtype: str | None
) -> Iterator[Buffer]:
    from modelfmt.container.compression import encode_again  # It imports numpy.

    with suppress(*_SEED_ERRORS):
        yield from encode_again(like, container.segment_blocks(index), dtype)
