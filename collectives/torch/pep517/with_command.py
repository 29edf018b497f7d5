"""The build backend: maturin builds the extension, and this adds the `rankwise` command.

The command goes in as the executable itself, so no Python stands between it and the shell.
`pip install -C command=no` leaves it out.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-not-found]

Settings = Mapping[str, Any] | None

PACKAGE = Path(__file__).resolve().parents[1]
WORKSPACE = PACKAGE.parents[1]

# A Rust that maturin fetched for itself would not be there for the command.
os.environ["MATURIN_NO_INSTALL_RUST"] = "1"
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return ["wheel"] if _wants_command(config_settings) else []


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    return _call(maturin.prepare_metadata_for_build_wheel, metadata_directory, config_settings)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(maturin.build_wheel, wheel_directory, config_settings)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _build(maturin.build_editable, wheel_directory, config_settings)


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """Packs what git tracks of the workspace. maturin would leave out the command's crates."""
    with tempfile.TemporaryDirectory() as scratch:
        info = Path(scratch, prepare_metadata_for_build_wheel(scratch, config_settings))
        added = {
            "PKG-INFO": (info / "METADATA").read_bytes(),
            "pyproject.toml": _pyproject_for_workspace().encode(),
        }
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=WORKSPACE)
    tracked = os.fsdecode(listed).split("\0")
    if "Cargo.lock" not in tracked:
        sys.exit(f"an sdist is made from a git checkout, and git does not track {WORKSPACE}")
    path = Path(sdist_directory, f"{info.stem}.tar.gz")
    with tarfile.open(path, "w:gz", dereference=True) as archive:
        for name in tracked:
            if (WORKSPACE / name).is_file():
                archive.add(WORKSPACE / name, f"{info.stem}/{name}")
        for name, content in added.items():
            entry = archive.gettarinfo(PACKAGE / "pyproject.toml", f"{info.stem}/{name}")
            entry.size = len(content)
            archive.addfile(entry, BytesIO(content))
    return path.name


def _pyproject_for_workspace() -> str:
    """The package's first table, `[build-system]`, as seen from the top of an sdist."""
    table = (PACKAGE / "pyproject.toml").read_text("utf-8").split("\n\n")[0]
    here = Path(__file__).resolve().parent
    return table.replace(f'"{here.name}"', f'"{here.relative_to(WORKSPACE)}"') + "\n"


def _wants_command(settings: Settings) -> bool:
    choice = (settings or {}).get("command", "yes")
    if choice not in ("yes", "no"):
        sys.exit(f"the setting `command` is yes or no, not {choice!r}")
    return bool(choice == "yes")


@contextmanager
def _inside(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _call(hook: Callable[[str, Settings], str], folder: str, settings: Settings) -> str:
    """Calls maturin in the package's folder. The build of an sdist starts above it."""
    folder = os.path.abspath(folder)
    with _inside(PACKAGE):
        return hook(folder, settings)


def _build(hook: Callable[[str, Settings], str], folder: str, settings: Settings) -> str:
    name = _call(hook, folder, settings)
    if _wants_command(settings):
        _add_script(Path(folder, name), _build_command(settings))
    return name


def _build_command(settings: Settings) -> Path:
    """Builds it with the options for cargo that the extension was given."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--profile", "--target", "--target-dir", "--jobs"):
        parser.add_argument(option)
    for option in ("--offline", "--frozen"):
        parser.add_argument(option, action="store_true", default=None)
    parser.set_defaults(profile="release")
    given, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))
    build = [os.environ.get("CARGO", "cargo"), "build", "--locked"]
    build += ["--package=rankwise", "--features=cuda", "--message-format=json-render-diagnostics"]
    for name, value in vars(given).items():
        if value is not None:
            build.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    messages = map(json.loads, subprocess.check_output(build, cwd=PACKAGE).splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def _add_script(wheel: Path, program: Path) -> None:
    tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.check_call([*tool, "unpack", "--dest", scratch, wheel])
        (unpacked,) = Path(scratch).iterdir()
        scripts = unpacked / f"{unpacked.name}.data" / "scripts"
        scripts.mkdir(parents=True, exist_ok=True)
        shutil.copy(program, scripts)
        subprocess.check_call([*tool, "pack", "--dest-dir", wheel.parent, unpacked])
