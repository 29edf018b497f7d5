#!/usr/bin/env bash
# Runs a bundle made by `cargo xtask gpu-bundle`. It needs tar and xz. The parts for a GPU need NVIDIA's
# driver, and NVRTC, cuBLAS and NCCL where rankwise looks for them; beside a PyTorch built for CUDA they are found.
#
# usage: run.sh [--list] [PART...]
# --list prints the parts instead of running them, cut so that each can be run alone in a few minutes.
#   tests       the tests for one GPU
#   two-cards   the tests of NCCL and of two GPUs. On one card, ranks pose as different hosts so that NCCL
#               takes them, and the tests that need a second card are named and skipped
#   huge        the tests of billions of elements
#   sanitizer   the tests for one GPU under compute-sanitizer. It stands for many parts, such as
#               sanitizer:graph:2, the second dozen tests of gpu-tests/graph-*
#   torch       the PyTorch backend's tests; needs pytest, a PyTorch built for CUDA, and a compiler for C++20
#               unless python/rankwise/c10d/prebuilt has that release
#   onnx        the tests of ONNX Runtime's CUDA provider; needs onnxruntime-gpu 1.18 or later, which
#               ORT_DYLIB_PATH may name, and its CUDA runtime, cuBLAS and cuDNN in the loader's path
#   kernels     fused kernels beside a copy and torch.compile; fails if one is slower than torch.compile
#   nccl        calls and DDP steps beside PyTorch's NCCL backend, on 1 and 2 ranks; needs PyTorch as for `torch`,
#               and fails if nccl_bench.py finds a limit passed
#   all-reduce  a staged 25 MiB all-reduce beside Gloo's
#   injected    faults on demand; only for the model of NVIDIA's libraries, and left out by default
# These need no GPU, but a core for each rank. By default: 4-, 8- and 16-ranks, 8-oneccl and 8-steps, as far as cores go.
#   N-ranks     every collective on N ranks with fresh data, beside Open MPI and MPICH; ROUNDS is 3 by default
#   N-oneccl    the all-reduce beside oneCCL
#   N-steps     whole steps of training and decoding on N ranks, beside Gloo; needs PyTorch, and a compiler
#               as for `torch`; STEPS is 15 by default
# PYTHON names the interpreter, and FILTER narrows the tests, as in FILTER=gpu::streams, or for `torch`
# as pytest's -k does.
# A part that finds nothing to run fails.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/python PYTHONUNBUFFERED=1 NCCL_SOCKET_IFNAME=lo
sanitized_at_once=12
[[ ! -e programs.tar.xz ]] || { tar --extract --file programs.tar.xz && rm programs.tar.xz; } || exit

# many_cores PART ARGUMENT...
many_cores() {
  local log=$1.log
  PEERS=$PWD/peers GLOO_SOCKET_IFNAME=lo OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    ./xtask many-cores --programs . --scratch . --ranks "${1%-*}" "${@:2}" 2>"$log" ||
    { tail -n 40 "$log" >&2 && return 1; }
}

has_one_card() {
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    [[ $CUDA_VISIBLE_DEVICES != *,* ]]
  else
    [[ $(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU') == 1 ]]
  fi
}

# list_tests PROGRAM FILTER
list_tests() {
  "$1" --list --ignored "$2" | sed -n 's/: test$//p'
}

# each_program FILTER
each_program() {
  local program tests skipped name ran=0 status=0
  for program in gpu-tests/*; do
    tests=$(list_tests "$program" "$1") || status=1
    if [[ $1 == *two_cards* ]] && has_one_card; then
      # Without --ignored nothing runs, and each test gives its reason.
      skipped=$("$program" "$1" | sed -n 's/^test \(.*\) \.\.\. ignored, needs two GPUs$/\1/p')
      for name in $skipped; do
        echo "-- $program: skipped $name, which needs a second card"
      done
      tests=$(grep -vxF -e "$skipped" <<<"$tests")
    fi
    [[ $tests ]] || continue
    ran=1
    echo "-- $program"
    mapfile -t tests <<<"$tests"
    "$program" --ignored --exact "${tests[@]}" || status=1
    unset tests
  done
  ((ran)) || { echo "run.sh: no test matches '$1'" >&2 && return 1; }
  return $status
}

sanitizer_parts() {
  local program name count slice
  for program in gpu-tests/*; do
    name=${program##*/} count=$(list_tests "$program" "${FILTER:-gpu::}" | wc -l)
    for ((slice = 1; (slice - 1) * sanitized_at_once < count; slice++)); do
      echo "sanitizer:${name%-*}:$slice"
    done
  done | sort -uV
}

# sanitize NAME SLICE
sanitize() {
  local program tests ran=0 status=0
  for program in gpu-tests/"$1"-*; do
    mapfile -t -s $((($2 - 1) * sanitized_at_once)) -n $sanitized_at_once tests \
      < <(list_tests "$program" "${FILTER:-gpu::}")
    ((${#tests[@]})) || continue
    ran=1
    # Some tests provoke a driver error on purpose, and some start CUDA only in a child process.
    compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no --require-cuda-init no \
      "$program" --ignored --exact "${tests[@]}" || status=1
  done
  ((ran)) || { echo "run.sh: there are no such tests; try run.sh --list sanitizer" >&2 && return 1; }
  return $status
}

part() {
  local ranks status=0
  case $1 in
    tests) each_program "${FILTER:-gpu::}" ;;
    two-cards) each_program "${FILTER:-two_cards::}" ;;
    huge) each_program huge:: ;;
    sanitizer) echo "run.sh: no test matches '${FILTER:-gpu::}'" >&2 && return 1 ;;
    sanitizer:*:[1-9] | sanitizer:*:[1-9][0-9]) sanitize "$(cut -d: -f2 <<<"$1")" "${1##*:}" ;;
    torch)
      # Without a GPU these tests skip themselves, and pytest calls that a success.
      "$python" -c 'import sys, torch; torch.cuda.device_count() or sys.exit("run.sh: this PyTorch sees no GPU")' &&
        "$python" -m pytest --quiet -rs -p no:cacheprovider -k "${FILTER:-}" torch-tests/torch_backend/test_cuda*.py
      ;;
    onnx) each_program cuda::provider:: ;;
    injected) each_program injected:: ;;
    kernels)
      ./rankwise bench fusion --device cuda:0 --elements 16777216,268435456 --json | tee kernels.json &&
        "$python" fusion_bench.py --device cuda --beside kernels.json 16777216 268435456
      ;;
    nccl)
      for ranks in 1 2; do
        ./rankwise run -n $ranks -- "$python" nccl_bench.py || status=1
      done
      return $status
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

only_lists=0
[[ ${1:-} != --list ]] || { only_lists=1 && shift; }
parts=("$@")
if ((${#parts[@]} == 0)); then
  [[ ! -d gpu-tests ]] || parts=(tests two-cards torch nccl kernels all-reduce huge onnx sanitizer)
  cores=$(OMP_NUM_THREADS='' nproc)
  for name in 4-ranks 8-ranks 16-ranks 8-oneccl 8-steps; do
    ((${name%-*} > cores)) || parts+=("$name")
  done
  ((${#parts[@]})) || { echo "run.sh: $cores cores are too few; name a part, such as 2-ranks" >&2 && exit 2; }
fi
mapfile -t parts < <(for name in "${parts[@]}"; do
  { [[ $name == sanitizer ]] && sanitizer_parts | grep .; } || echo "$name"
done)
((!only_lists)) || { printf '%s\n' "${parts[@]}" && exit; }
failed=()
for name in "${parts[@]}"; do
  echo "== $name"
  part "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" >&2 && exit 1; }
echo "passed: ${parts[*]}"
