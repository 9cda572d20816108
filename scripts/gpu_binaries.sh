#!/usr/bin/env bash
# Builds what gpu_report.sh needs into a folder, to be carried to a machine with a GPU.
#
# Usage: gpu_binaries.sh FOLDER
set -euo pipefail
mkdir -p "${1:?usage: gpu_binaries.sh FOLDER}"
folder=$(realpath "$1")
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-target}/release
cargo build --release --locked --workspace --bin tensorferry \
    --example cuda_kernel --example vulkan_kernel --example wgpu_kernel
strip -o "$folder/tensorferry" "$built/tensorferry"
for backend in cuda vulkan wgpu; do
    strip -o "$folder/kernel-$backend" "$built/examples/${backend}_kernel"
done
