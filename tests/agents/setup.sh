#!/bin/sh
# Installs what the tests in this folder need: the pinned agent CLIs (into .tools/, or $MONITORD_TEST_TOOLS),
# and the system's programs for terminals, namespaces and Claude Code's sandbox.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
prefix=${MONITORD_TEST_TOOLS:-$root/.tools}/agents
pins="@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 opencode-ai@1.19.6"

"$root/scripts/require-node.sh"
"$root/scripts/require-programs.sh" tmux bwrap:bubblewrap socat ip:iproute2 unshare:util-linux git

if [ "$(cat "$prefix/pins" 2>/dev/null)" != "$pins" ]; then
    mkdir -p "$prefix"
    # shellcheck disable=SC2086
    npm install --prefix "$prefix" --no-audit --no-fund --loglevel=error $pins
    echo "$pins" >"$prefix/pins"
fi
