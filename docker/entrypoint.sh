#!/usr/bin/env bash
# train, eval, embed, predict and doctor go through torchrun. Anything that is not ours, such as
# bash or wandb, runs as it is.
set -euo pipefail

case ${1:---help} in
  train | eval | embed | predict | doctor)
    [[ " $* " == *" --help "* ]] && exec dist-ssl "$@"
    export DIST_SSL_NEEDS_MOUNT=1
    exec bash "$(dirname "$0")/torchrun.sh" "$@"
    ;;
  demo | pack | index | status | compare | search | export | dashboard | -*) exec dist-ssl "$@" ;;
  *) exec "$@" ;;
esac
