#!/usr/bin/env bash
# Tests and times the GPU backends with prebuilt binaries, and writes a report. It needs an NVIDIA
# GPU, and no Rust or network. The steps' time limits add up to less than 8 minutes.
#
# Usage: gpu_report.sh BINARIES [REPORT]
# BINARIES is a folder with `tensorferry` and the kernel examples, made by gpu_binaries.sh.
set -uo pipefail
binaries=${1:?usage: gpu_report.sh BINARIES [REPORT]}
report=${2:-gpu-report.md}
program=$binaries/tensorferry
failures=0

# step TITLE SECONDS COMMAND...: runs one step, and reports its outcome and the end of its output.
step() {
    local title=$1 limit=$2 start=$SECONDS output status outcome=passed
    shift 2
    if ! command -v "$1" >/dev/null; then
        printf '\n# %s: skipped, %s is missing\n' "$title" "$1"
        return
    fi
    output=$(timeout -k 2 "$limit" "$@" 2>&1)
    status=$?
    if ((status != 0)); then
        outcome="FAILED with status $status"
        failures=$((failures + 1))
    fi
    printf '\n# %s: %s, %d s\n\n```\n%s\n```\n' "$title" "$outcome" $((SECONDS - start)) "$(tail -n 80 <<<"$output")"
}

run() {
    step "GPU" 5 nvidia-smi --query-gpu=name,driver_version,pcie.link.gen.max,pcie.link.width.max --format=csv
    echo "Host: $(nproc) cores, $(lscpu | sed -n 's/^Model name: *//p')"
    step "Devices" 10 "$program" devices
    step "Conformance" 170 "$program" conformance --device cuda:0 --device vulkan:0 --device wgpu:0
    for backend in cuda vulkan wgpu; do
        step "Kernel example on $backend" 10 "$binaries/kernel-$backend"
    done
    step "Conformance under compute-sanitizer" 100 \
        compute-sanitizer --error-exitcode 1 --report-api-errors no "$program" conformance --device cuda:0
    step "256 MiB on every GPU backend" 40 \
        "$program" bench 'f32[8192,8192]' 'f32[8192,8192]{0,1}' --device cuda:0,vulkan:0,wgpu:0 --seconds 0.3
    step "Beside PyTorch and JAX" 100 python3 "$(dirname "$0")/gpu_bench.py" "$program"
    printf '\n%d steps failed.\n' "$failures"
    ((failures == 0))
}

run | tee "$report"
