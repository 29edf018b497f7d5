"""``python -m rankwise``: becomes the command that was installed with this package."""

import os
import signal
import sys
from importlib import metadata
from pathlib import Path

NAME = "rankwise"


def find_command() -> Path | None:
    """Where the installer put it. One on `PATH` may belong to another version."""
    try:
        package = metadata.distribution(NAME)
    except metadata.PackageNotFoundError:
        return None
    recorded = [str(file) for file in package.files or [] if file.name == NAME]
    # `pip install --target` moves it into the target, after it has written the record.
    places = [f"bin/{NAME}", *recorded] if recorded else []
    paths = (Path(str(package.locate_file(place))) for place in places)
    return next((path for path in paths if path.is_file()), None)


def main() -> None:
    command = find_command()
    if command is None:
        sys.exit(f"{NAME}: the command was not installed with {Path(__file__).parent}")
    # Python ignores these, and the command and its ranks would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execv(command, [NAME, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{NAME}: cannot start {command}: {error.strerror}")


if __name__ == "__main__":
    main()
