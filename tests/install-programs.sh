#!/usr/bin/env bash
# Installs each PROGRAM or PROGRAM:PACKAGE that is not on the PATH.
set -euo pipefail

missing=()
for wanted; do
  command -v "${wanted%%:*}" >/dev/null || missing+=("${wanted##*:}")
done
((${#missing[@]})) || exit 0

if command -v apt-get >/dev/null; then
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq || true # One dead source must not stop the others.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq "${missing[@]}"
elif command -v brew >/dev/null; then
  brew install "${missing[@]}"
else
  echo "Please install: ${missing[*]}" >&2
  exit 1
fi
