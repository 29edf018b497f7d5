"""Runs at the end of every `import torch`, so it stands apart from `rankwise` and is small."""

import sys


def run() -> None:
    if "rankwise" in sys.modules and sys.modules["torch"].distributed.is_available():
        from rankwise._backend import register

        register()
