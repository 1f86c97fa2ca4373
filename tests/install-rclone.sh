#!/usr/bin/env bash
# Puts an rclone that can `serve s3` (1.65 or later, so newer than Debian's) in the folder $1.
set -euo pipefail

PATH=$1:$PATH
[[ $(rclone serve --help 2>/dev/null) == *" s3 "* ]] && exit 0
for conda in micromamba mamba conda; do
  if command -v "$conda" >/dev/null; then
    "$conda" create --quiet --yes --prefix "$1/../rclone" --override-channels -c conda-forge 'rclone>=1.65'
    exec ln -sf ../rclone/bin/rclone "$1/rclone"
  fi
done
echo "The S3 test needs rclone 1.65 or later, or conda to install it; it will be skipped." >&2
[[ -z ${CI-} ]]
