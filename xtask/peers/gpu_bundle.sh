#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask gpu-bundle`. It needs NVIDIA's driver, and NVRTC, cuBLAS and NCCL
# where rankwise looks for them; beside a PyTorch built for CUDA they are found.
#
# usage: run.sh [PART...]
#   tests       the tests for one GPU
#   two-cards   the tests for two; left out by default where there is one
#   huge        the tests of billions of elements
#   sanitizer   the tests for one GPU under compute-sanitizer
#   torch       the PyTorch backend's tests; needs pytest, a PyTorch built for CUDA, and a compiler for C++20
#               unless python/rankwise/c10d/prebuilt has that release
#   onnx        the tests of ONNX Runtime's CUDA provider; needs onnxruntime-gpu 1.18 or later, which
#               ORT_DYLIB_PATH may name, and its CUDA runtime, cuBLAS and cuDNN in the loader's path
#   kernels     fused kernels beside a copy and torch.compile
#   all-reduce  a staged 25 MiB all-reduce beside Gloo's
#   injected    faults on demand; only for the model of NVIDIA's libraries, and left out by default
# PYTHON names the interpreter, and FILTER narrows the tests, as in FILTER=gpu::streams.
# A part that finds nothing to run fails.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python PYTHONUNBUFFERED=1
for packed in gpu-tests/*.gz; do
  [[ ! -e $packed ]] || gzip --decompress --force "$packed" || exit
done

# each_program FILTER [WRAPPER...]
each_program() {
  local filter=$1 program listed ran=0 status=0
  shift
  for program in gpu-tests/*; do
    listed=$("$program" --list --ignored "$filter") || status=1
    [[ $listed == *": test"* ]] || continue
    ran=1
    echo "-- $program"
    "$@" "$program" --ignored "$filter" || status=1
  done
  ((ran)) || { echo "run.sh: no test matches '$filter'" >&2 && return 1; }
  return $status
}

part() {
  case $1 in
    tests) each_program "${FILTER:-gpu::}" ;;
    two-cards) each_program two_cards:: ;;
    huge) each_program huge:: ;;
    sanitizer)
      # Some tests provoke a driver error on purpose, and listing them starts no CUDA at all.
      each_program "${FILTER:-gpu::}" compute-sanitizer --target-processes all --error-exitcode 1 \
        --report-api-errors no --require-cuda-init no
      ;;
    torch)
      # Without a GPU these tests skip themselves, and pytest calls that a success.
      "$python" -c 'import sys, torch; torch.cuda.device_count() or sys.exit("run.sh: this PyTorch sees no GPU")' &&
        "$python" -m pytest --quiet -rs -p no:cacheprovider torch-tests/torch_backend/test_cuda.py
      ;;
    onnx) each_program cuda::provider:: ;;
    injected) each_program injected:: ;;
    kernels)
      ./rankwise bench fusion --device cuda:0 --elements 16777216,268435456 &&
        "$python" fusion_bench.py --device cuda 16777216 268435456
      ;;
    all-reduce)
      RANKWISE_NCCL=0 ./rankwise bench allreduce -n 2 --device cuda:0 --sizes 25M --json &&
        GLOO_SOCKET_IFNAME=lo ./rankwise run -n 2 -- "$python" torch_bench.py --device cuda gloo allreduce 26214400
      ;;
    *) echo "run.sh: no part is named '$1'" >&2 && return 2 ;;
  esac
}

parts=("$@")
if ((${#parts[@]} == 0)); then
  parts=(tests huge torch onnx kernels all-reduce sanitizer)
  (($(nvidia-smi --list-gpus | wc -l) < 2)) || parts+=(two-cards)
fi
failed=()
for name in "${parts[@]}"; do
  echo "== $name"
  part "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
echo "passed: ${parts[*]}"
