#!/bin/sh
# Prints the path of a Python of the version in .python-version that can make a virtual environment, or fails.
# A later one will not do: orjson and stringzilla have no build for it, and building orjson takes a Rust compiler.
set -u
version=$(cat "$(dirname "$0")/../.python-version")

# Each candidate is run, because a name proves nothing: a pyenv shim exists even where it would fail.
try() {
    for python; do
        "$python" -I -c '
import ensurepip, sys, sysconfig
fits = "%d.%d" % sys.version_info[:2] == sys.argv[1] and sys.implementation.name == "cpython"
if not fits or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(1)
print(sys._base_executable)' "$version" 2>/dev/null </dev/null && exit
    done
}

for name in "python$version" python3 python; do
    IFS=:
    for folder in $PATH; do
        [ ! -x "$folder/$name" ] || try "$folder/$name"
    done
    unset IFS
done
# Version managers keep interpreters that are on no PATH.
data=${XDG_DATA_HOME:-${HOME-}/.local/share}
try "${UV_PYTHON_INSTALL_DIR:-$data/uv/python}/cpython-$version"*/bin/python3 \
    "${PYENV_ROOT:-${HOME-}/.pyenv}/versions/$version"*/bin/python3 \
    "${MISE_DATA_DIR:-$data/mise}/installs/python/$version"*/bin/python3 \
    "${ASDF_DATA_DIR:-${HOME-}/.asdf}/installs/python/$version"*/bin/python3
exit 1
