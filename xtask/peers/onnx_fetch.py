"""Downloads MiniLM, or an old ONNX Runtime, into a folder that is named for it and lacks it."""

import subprocess
import sys
from pathlib import Path

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_FILES = ["onnx/model.onnx", "onnx/model_quantized.onnx", "vocab.txt"]


def fetch_minilm(folder: Path) -> None:
    from huggingface_hub import hf_hub_download  # type: ignore[import-not-found]

    for name in MINILM_FILES:
        if not (folder / name).exists():
            hf_hub_download(MINILM, name, local_dir=folder)


def fetch_library(folder: Path, version: str) -> None:
    if not (folder / "onnxruntime/capi").exists():
        options = ["--quiet", "--no-deps", "--no-compile", "--root-user-action=ignore"]
        package = f"onnxruntime=={version}"
        pip = [sys.executable, "-m", "pip", "install", *options, "--target", str(folder), package]
        subprocess.run(pip, check=True)


def main() -> None:
    folder = Path(sys.argv[1])
    if folder.name == "minilm":
        fetch_minilm(folder)
    else:
        fetch_library(folder, folder.name.removeprefix("onnxruntime-"))


if __name__ == "__main__":
    main()
