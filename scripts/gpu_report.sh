#!/usr/bin/env bash
# Tests and times the GPU backends with prebuilt binaries, and writes a report. It needs no Rust and
# no network, and its steps' time limits add up to less than 9 minutes. A backend without a real GPU is
# reported as skipped.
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
    local found backend devices=()
    found=$(timeout 10 "$program" devices)
    for backend in cuda vulkan wgpu; do
        if ! grep -Eq "^$backend:0 +(discrete|integrated)" <<<"$found"; then
            printf '\n# %s: skipped, it has no real GPU\n' "$backend"
            continue
        fi
        devices+=(--device "$backend:0")
        step "Kernel example on $backend" 10 "$binaries/kernel-$backend"
    done
    if ((${#devices[@]} == 0)); then
        printf '\nFAILED: no backend has a real GPU.\n'
        return 1
    fi
    step "Conformance" 190 "$program" conformance "${devices[@]}"
    step "Cases that need gigabytes" 60 "$program" conformance "${devices[@]}" --big --filter past_32_bits
    step "256 MiB on every GPU backend" 40 \
        "$program" bench 'f32[8192,8192]' 'f32[8192,8192]{0,1}' "${devices[@]}" --seconds 0.3
    if [[ ${devices[1]} == cuda:0 ]]; then
        step "Conformance under compute-sanitizer" 90 compute-sanitizer --error-exitcode 1 \
            --report-api-errors no "$program" conformance --device cuda:0
        step "Beside PyTorch and JAX" 80 python3 "$(dirname "$0")/gpu_bench.py" "$program"
    fi
    printf '\n%d steps failed.\n' "$failures"
    ((failures == 0))
}

run | tee "$report"
