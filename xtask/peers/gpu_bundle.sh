#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask gpu-bundle`. It needs tar and xz. The parts for a GPU need NVIDIA's
# driver, and NVRTC, cuBLAS and NCCL where rankwise looks for them; beside a PyTorch built for CUDA they are found.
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
# These need no GPU, but a core for each rank. By default: 4-, 8- and 16-ranks, 8-oneccl and 8-steps, as far as cores go.
#   N-ranks     every collective on N ranks with fresh data, beside Open MPI and MPICH; ROUNDS is 3 by default
#   N-oneccl    the all-reduce beside oneCCL
#   N-steps     whole steps of training and decoding on N ranks, beside Gloo; needs PyTorch, and a compiler
#               as for `torch`; STEPS is 15 by default
# PYTHON names the interpreter, and FILTER narrows the tests, as in FILTER=gpu::streams.
# A part that finds nothing to run fails.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python PYTHONUNBUFFERED=1
[[ ! -e programs.tar.xz ]] || { tar --extract --file programs.tar.xz && rm programs.tar.xz; } || exit

# many_cores PART ARGUMENT...
many_cores() {
  local log=$1.log
  PEERS=$PWD/peers GLOO_SOCKET_IFNAME=lo OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    ./xtask many-cores --programs . --scratch . --ranks "${1%-*}" "${@:2}" 2>"$log" ||
    { tail -n 40 "$log" >&2 && return 1; }
}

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
    [1-9]*-ranks) many_cores "$1" collectives --rounds "${ROUNDS:-3}" ;;
    [1-9]*-oneccl) many_cores "$1" oneccl --rounds "${ROUNDS:-3}" ;;
    [1-9]*-steps) many_cores "$1" steps "$python" train_bench.py --steps "${STEPS:-15}" ;;
    *) echo "run.sh: no part is named '$1'" >&2 && return 2 ;;
  esac
}

parts=("$@")
if ((${#parts[@]} == 0)); then
  if [[ -d gpu-tests ]]; then
    parts=(tests huge torch onnx kernels all-reduce sanitizer)
    (($(nvidia-smi --list-gpus | wc -l) < 2)) || parts+=(two-cards)
  fi
  cores=$(OMP_NUM_THREADS='' nproc)
  for name in 4-ranks 8-ranks 16-ranks 8-oneccl 8-steps; do
    ((${name%-*} > cores)) || parts+=("$name")
  done
  ((${#parts[@]})) || { echo "run.sh: $cores cores are too few; name a part, such as 2-ranks" >&2 && exit 2; }
fi
failed=()
for name in "${parts[@]}"; do
  echo "== $name"
  part "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
echo "passed: ${parts[*]}"
