#!/usr/bin/env bash
# train, eval, embed and doctor go through torchrun. Anything that is not ours, such as bash or
# wandb, runs as it is.
set -euo pipefail

case ${1:---help} in
  train | eval | embed | doctor)
    [[ " $* " == *" --help "* ]] && exec dist-ssl "$@"
    export DIST_SSL_NEEDS_MOUNT=1
    exec bash "$(dirname "$0")/torchrun.sh" "$@"
    ;;
  demo | pack | index | status | compare | export | dashboard | -*) exec dist-ssl "$@" ;;
  *) exec "$@" ;;
esac
