#!/bin/sh
# Stands in for ssh among the namespaces of hosts.py: login.sh PREFIX ADDRESS [--] COMMAND...
# As with ssh, a shell reads the command, unless it follows "--".
set -eu

namespace="$1-$2"
host=$(echo "$namespace" | tr . -)
shift 2
if [ "$1" = -- ]; then shift; else set -- sh -c "$*"; fi
exec ip netns exec "$namespace" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$host" "$@"
