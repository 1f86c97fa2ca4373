#!/usr/bin/env bash
# Runs a dist-ssl command under torchrun, on every GPU of this node (or one CPU rank).
#
#   launch/torchrun.sh train imagenet/simclr run_dir=/shared/runs/a data.train=/shared/shards
#
# For several nodes, run it on each, with:
#   NNODES        4, or 2:4 for a job that shrinks and grows
#   MASTER_ADDR   the node that hosts the rendezvous (and MASTER_PORT, default 29400)
#   NODE_RANK     0 on that node, anything else on the others
#   NODE_ADDR     this node's address, if the others cannot reach it by its host name
# Also: NPROC_PER_NODE, MAX_RESTARTS (default 3), JOB_ID, RDZV_CONF.
#
# Exit status: 0 done or paused, 2 a mistake in the input (do not retry), else worth another try.
set -euo pipefail

if [[ ${1-} == train && " $*" != *" run_dir="* ]] && ! grep -qs '^run_dir:' "${2-}"; then
  echo "Error: add run_dir=FOLDER, on a disk that outlives the job. A restart resumes from it." >&2
  exit 2
fi

python=${PYTHON:-python3}
count_gpus='import torch; print(torch.cuda.device_count() or 1)'
settings=(
  --nnodes="${NNODES:-1}"
  --nproc-per-node="${NPROC_PER_NODE:-$("$python" -c "$count_gpus")}"
  --max-restarts="${MAX_RESTARTS:-3}"
  --rdzv-backend=c10d
  --rdzv-id="${JOB_ID:-dist-ssl}"
  --signals-to-handle="SIGTERM,SIGINT,SIGUSR1"
)
if [[ ${NNODES:-1} == 1 ]]; then
  settings+=(--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
else
  # torchrun's own guess at whether this node is the host fails behind many kinds of DNS.
  is_host=$((${NODE_RANK:?set NODE_RANK: 0 on MASTER_ADDR, another number elsewhere} == 0))
  settings+=(
    --rdzv-endpoint="${MASTER_ADDR:?set MASTER_ADDR to the first node}:${MASTER_PORT:-29400}"
    --rdzv-conf="is_host=$is_host,read_timeout=300${RDZV_CONF:+,$RDZV_CONF}"
    ${NODE_ADDR:+--local-addr="$NODE_ADDR"}
  )
fi
# Without this, ranks hang when they start again after a restart.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# torchrun turns every failure into status 1, so ranks tell us of a mistake through a file.
if [[ -z ${DIST_SSL_MISTAKE_FILE-} ]]; then
  DIST_SSL_MISTAKE_FILE=$(mktemp)
  export DIST_SSL_MISTAKE_FILE
  trap 'rm -f "$DIST_SSL_MISTAKE_FILE"' EXIT
fi

"$python" -m torch.distributed.run "${settings[@]}" -m dist_ssl "$@" &
launcher=$!
stopping=
stop() {
  # A second signal would make torchrun kill the ranks while they save.
  [[ $stopping ]] || kill -TERM "$launcher" 2>/dev/null || true
  stopping=yes
}
trap stop TERM INT HUP USR1
while kill -0 "$launcher" 2>/dev/null; do
  [[ -s $DIST_SSL_MISTAKE_FILE ]] && stop
  sleep 0.5 || true
done
if [[ -s $DIST_SSL_MISTAKE_FILE ]]; then
  echo "Not restarting: $(cat "$DIST_SSL_MISTAKE_FILE")" >&2
  exit 2
fi
wait "$launcher"
