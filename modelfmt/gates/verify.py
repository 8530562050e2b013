"""`modelfmt.verify`: is this file what was written?"""

from __future__ import annotations

from modelfmt.errors import DamagedFileError, describe_error
from modelfmt.loading.detection import open_store
from modelfmt.loading.store import Progress, Verification
from modelfmt.wire.locations import Location, display_name


def verify(file: Location, *, progress: Progress | None = None) -> Verification:
    """Check every byte of a container, or a vendor's file's structure and stated digests.

    Damage is listed in the result. A file that cannot be judged at all raises, as for `open`.
    """
    try:
        store = open_store(file)
    except DamagedFileError as error:
        name = display_name(file)
        problem = describe_error(error, known_file=name)
        return Verification(file=name, format=None, problems=(problem,))
    with store:
        return store.verify(progress)
