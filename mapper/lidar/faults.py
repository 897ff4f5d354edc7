"""Why a file cannot be read. Such a fault fails only the cells that need the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mapper.errors import InputError, cannot_read
from mapper.storage import Location


class UnreadableError(InputError):
    def __init__(self, message: str, nodes: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.nodes = dict(nodes or {})
        """If only some nodes of an octree are at fault, the message of each."""


def damaged(file: Location, fault: str) -> UnreadableError:
    return UnreadableError(f"{file} is damaged or is not lidar: {fault}. Download or export it again, or leave it out.")


@contextmanager
def naming_faults(file: Location) -> Iterator[None]:
    """Turn whatever storage, laspy and lazrs raise on a bad file into a message that names it."""
    try:
        yield
    except InputError, KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except (FileNotFoundError, PermissionError, ConnectionError) as error:
        raise UnreadableError(cannot_read(file, error)) from error
    except BaseException as error:  # a panic in lazrs is not an Exception
        raise damaged(file, str(error) or type(error).__name__) from error
