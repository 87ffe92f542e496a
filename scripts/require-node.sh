#!/bin/sh
# Fails unless npm is there, with a Node.js no older than the one in .node-version.
wanted=$(cat "$(dirname "$0")/../.node-version")
found=$(node -p 'parseInt(process.versions.node)' 2>/dev/null)
[ "${found:-0}" -ge "$wanted" ] && command -v npm >/dev/null && exit
echo "This needs Node.js $wanted or later, with npm. Get it from https://nodejs.org, or with \`nvm install $wanted\`." >&2
exit 1
