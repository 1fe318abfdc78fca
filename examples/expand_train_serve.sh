#!/usr/bin/env bash
# From a small real model to a verified server: expand, fine-tune, serve, verify.
#
#   pip install ".[models]"
#   examples/expand_train_serve.sh DIR [SOURCE]
#
# DIR is a new folder for the checkpoints. SOURCE is a Qwen3 chat model, as a folder or a Hub name,
# and by default the demo model with one stream. PORT and SGLANG go to `make serve`.
set -euo pipefail

examples=$(dirname "$(realpath "$0")")
dir=$(realpath -m "${1:?Name a new folder for the checkpoints.}")
source=${2:-$dir/base}
port=${PORT:-30000}
url=http://127.0.0.1:$port

[ $# -gt 1 ] || scale-seq demo-model "$source" --streams 1
scale-seq expand "$source" "$dir/expanded" --streams 2
python "$examples/finetune.py" "$dir/expanded" "$examples/chats.jsonl" "$dir/tuned"

set -m # The server gets a process group of its own, so that one signal stops it.
make -s -C "$examples/.." serve MODEL="$dir/tuned" PORT="$port" SGLANG="${SGLANG:-}" \
    </dev/null &> >(tee "$dir/serve.txt") &
server=$!
set +m
trap 'kill -TERM -- -$server 2>/dev/null && wait $server || true' EXIT
until grep -qs "Serving at" "$dir/serve.txt"; do
    kill -0 $server 2>/dev/null || exit 2
    sleep 1
done

scale-seq verify "$dir/tuned" --url "$url" --tokens 64
curl --silent --show-error --fail "$url/v1/chat/completions" -H 'Content-Type: application/json' -d '{
    "model": "default", "temperature": 0, "max_tokens": 32,
    "messages": [{"role": "user", "content": "Who keeps the lighthouse on Varn Island?"}]}'
echo
