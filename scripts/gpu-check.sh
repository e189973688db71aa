#!/usr/bin/env bash
# Everything that only a GPU can show, with no network and no weights. The results go to logs/gpu-check-*/.
# Usage: gpu-check.sh [--rehearse] [STAGE...]. --rehearse runs on a CPU, at toy sizes.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
[[ -n ${PYTHON:-} ]] || { PYTHON=.venv/bin/python; [[ -x $PYTHON ]] || PYTHON=python3; }
export HF_HUB_OFFLINE=1

all_stages=(kernels real-width demo gradients bench bench-deterministic bench-int8 bench-as-a100
  bench-24gb sdar llada training)
if [[ ${1:-} == --rehearse ]]; then
  shift
  export TRITON_INTERPRET=1
  device=cpu processes=0 problems=32 memory_gib=80 training_batch=1
  mini=tests/golden/llada2/config.json sdar=tests/golden/sdar/config.json llada=tests/golden/llada/config.json
  large_job=2 medium_job=2 small_job=2 deterministic=()
else
  gpu=$("$PYTHON" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"gpu-check: torch {torch.__version__} sees no CUDA device; d3gen doctor says why")
properties = torch.cuda.get_device_properties(0)
print(properties.total_memory >> 30, properties.name)') || exit 2
  memory_gib=${gpu%% *}
  echo "${gpu#* }, $memory_gib GiB"
  export TRITON_INTERPRET=0
  device=cuda processes=8 problems=500 training_batch=16
  mini=llada2-mini sdar=sdar-8b llada=llada-8b
  large_job=3072 medium_job=384 small_job=16 deterministic=(--deterministic)
fi
for stage in "$@"; do
  [[ " ${all_stages[*]} " == *" $stage "* ]] && continue
  echo "usage: $0 [--rehearse] [STAGE...], where a stage is one of: ${all_stages[*]}" >&2 && exit 2
done
requested_stages=" ${*:-${all_stages[*]}} "

mkdir -p logs && output_directory=$(mktemp -d "logs/gpu-check-$(date +%Y%m%d-%H%M)-XXX") || exit
exit_status=0

# run_stage NAME MIN_GIB COMMAND... A failed stage does not stop the others, since each tests something else.
run_stage() {
  local start=$SECONDS result=passed min_gib=$2
  stage=$1
  shift 2
  [[ $requested_stages == *" $stage "* ]] || return 0
  echo "== $stage"
  if ((memory_gib < min_gib)); then
    result="NOT RUN (needs $min_gib GiB)"
  else
    "$@" 2>&1 | tee "$output_directory/$stage.log" || { result=FAILED exit_status=1; }
  fi
  printf '%-14s %s, %d s\n' "$stage" "$result" $((SECONDS - start)) >>"$output_directory/summary.txt"
}

run_tests() { "$PYTHON" -m pytest -q --tb=short "$@"; }
run_bench() { "$PYTHON" -m d3gen bench --device "$device" --to "$output_directory/$stage.json" --shape "$@"; }
run_as_a100() { D3GEN_AS_A100=1 "$@"; }

# Two batch sizes at once: on a GPU they must give the same trajectories.
run_demo() {
  local batch_size
  for batch_size in 48 500; do
    "$PYTHON" -m d3gen generate --model demo --data demo --limit "$problems" --workers 1 --device "$device" \
      --gen-length 160 --batch-size "$batch_size" "${deterministic[@]}" --out "$output_directory/demo-$batch_size" &
  done
  wait
  "$PYTHON" - "$device" "$output_directory"/demo-{48,500} <<'PYTHON'
import json, pathlib, sys
on_gpu, *runs = sys.argv[1] == "cuda", *map(pathlib.Path, sys.argv[2:])
summary = json.loads((runs[0] / "summary.json").read_text())
if summary["kept"] < summary["problems"] * 0.4:
    sys.exit("the demo teacher solved under 40% of the problems")
if on_gpu and not summary["energy"]["measured_j"]:
    sys.exit("NVML gave no power readings")
if on_gpu and len({(run / "trajectories.jsonl").read_bytes() for run in runs}) > 1:
    sys.exit("the two batch sizes gave different trajectories")
PYTHON
}

# Most checks spend their time compiling, so they run in parallel. The large ones need the GPU's memory.
large="31_bits or real_width"
run_stage kernels 0 run_tests tests/kernels/device_checks*.py -k "not ($large)" -n "$processes"
run_stage real-width 22 run_tests tests/kernels/device_checks.py -k "$large" -s
run_stage demo 0 run_demo
run_stage gradients 22 run_tests tests/training/test_gradients.py -n "$processes"
default_batch=(--batch-sizes auto --requests)
run_stage bench 38 run_bench "$mini" "${default_batch[@]}" "$large_job"
run_stage bench-deterministic 38 run_bench "$mini" "${default_batch[@]}" "$large_job" "${deterministic[@]}"
run_stage bench-int8 22 run_bench "$mini" "${default_batch[@]}" "$large_job" --quantization int8
run_stage bench-as-a100 38 run_as_a100 run_bench "$mini" "${default_batch[@]}" "$medium_job" --memory-gib 39
run_stage bench-24gb 22 run_as_a100 run_bench "$mini" "${default_batch[@]}" "$medium_job" --memory-gib 22 \
  --quantization int8
run_stage sdar 22 run_bench "$sdar" "${default_batch[@]}" "$medium_job"
run_stage llada 22 run_bench "$llada" "${default_batch[@]}" "$small_job"
run_stage training 75 "$PYTHON" -m d3gen bench --device "$device" --shape "$mini" --training \
  --batch-sizes "$training_batch"

echo "== $output_directory, $SECONDS s in all"
cat "$output_directory/summary.txt"
exit "$exit_status"
