#!/usr/bin/env bash
# What `make demo` runs: a training job and its trace, then a job that hangs and is told why.
set -euo pipefail
cd "$(dirname "$0")/.."
export FRNCCL_DIR=${FRNCCL_DIR:-build/demo} OMP_NUM_THREADS=1
mkdir -p "$FRNCCL_DIR"

torchrun=(torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4)
heading() { printf '\n== %s\n\n' "$*"; }
show() { printf '$ %s\n' "$*"; "$@"; }

heading "A training job on frnccl"
show "${torchrun[@]}" examples/train.py

heading "Its trace"
show frnccl show --rank 0
show frnccl analyze

heading "The same job, but one rank's data stops coming. This is what frnccl adds to the job's log"
log=$FRNCCL_DIR/hang.log
hang=("${torchrun[@]}" examples/train.py --hang --timeout 20)
echo "\$ ${hang[*]}"
if "${hang[@]}" 2>&1 | tee "$log" | sed -un '/^\[frnccl\]/,/^[^ []/{/^\[frnccl\]\|^  /p}'; then
  echo "The job should have failed: see $log" >&2
  exit 1
fi

heading "The job has timed out (its whole log is in $log). The traces give the same answer afterwards"
show frnccl analyze || [ $? -eq 1 ]
