#!/usr/bin/env bash
# On an offline node: run the CUDA tests, record the book, and leave one archive in FOLDER.
#   bash book/_tools/node.sh FOLDER [CHAPTER ...] [--benchmarks]   (PYTHON names another interpreter)
set -eu
case $0 in */*) here=${0%/*} ;; *) here=. ;; esac
root=$(cd "$here/../.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -m book._tools.evidence.node "$@"
