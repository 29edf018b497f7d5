"""Runs at the end of every `import torch`, which would fail with it.

So it stands apart from `rankwise`, which may be broken, and imports that only when it is needed.
"""

import os
import sys

VARIABLE = "RANKWISE_REPLACE_GLOO"
_JOIN = "RANKWISE_JOIN"
_WATCHES = ("RANKWISE_WATCH", "RANKWISE_DEBUGGER", "RANKWISE_CHECK_FINITE")
_FOREIGN_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# The spellings of `rankwise-settings`, which can't be asked without loading the extension.
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off", "none")


def run() -> None:
    value = _unquoted(os.environ.get(VARIABLE, ""))
    if value.lower() not in _OFF:
        try:
            from .gloo import replace

            mistake = f'{VARIABLE} is "{value}", but must be 1 or 0'
            replace(refusal=None if value.lower() in _ON else mistake)
        except Exception as error:  # noqa: BLE001 (see above)
            _report(f"{VARIABLE} is set, but Gloo can't be replaced", error)
    # A newcomer's `init_process_group` must be ours before it looks for a store.
    if sys.modules.get("rankwise") is not None or _unquoted(os.environ.get(_JOIN, "")):
        try:
            if sys.modules["torch"].distributed.is_available():
                from rankwise._backend import register

                register()
        except Exception as error:  # noqa: BLE001 (see above)
            _report("the backend can't be registered", error)
    watch()
    _explain_launcher()


def _explain_launcher() -> None:
    if "RANK" not in os.environ and any(it in os.environ for it in _FOREIGN_RANKS):
        try:
            if sys.modules["torch"].distributed.is_available():
                from .launchers import explain

                explain()
        except Exception as error:  # noqa: BLE001 (see above)
            _report("init_process_group can't be wrapped", error)


def watch() -> None:
    """Puts hooks into PyTorch, if a variable asks for them."""
    if names := [it for it in _WATCHES if _unquoted(os.environ.get(it, "")).lower() not in _OFF]:
        try:
            from rankwise._watch import install

            install()
        except Exception as error:  # noqa: BLE001 (see above)
            _report(f"{names[0]} is set, but PyTorch can't be watched", error)


def _unquoted(value: str) -> str:
    value = value.strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if is_quoted else value


def _report(what: str, error: Exception) -> None:
    """Not through `warnings`, whose filters may hide it or raise it."""
    try:
        os.write(2, f"rankwise: {what}: {error!r}\n".encode(errors="replace"))
    except OSError:
        return
