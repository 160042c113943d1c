# Sourced by the scripts beside it, after they have set $root to the checkout.
#
#   ensure_venv [EXTRA...]   Makes $root/.venv, and installs jan-api there with those extras.
#                            Costs nothing when setup.cfg has not changed since.

venv=$root/.venv

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "jan-api needs Python 3.11 or newer. Install it, or name it in the PYTHON variable." >&2
    return 1
}

# The stamp holds the checkout's path too: a virtual environment does not survive a move.
install_stamp() {
    echo "$root $(cksum <"$root/setup.cfg")"
}

is_installed() {
    [ -x "$venv/bin/python" ] || return 1
    for extra in "" "$@"; do
        [ "$(cat "$venv/.installed-$extra" 2>/dev/null)" = "$(install_stamp)" ] || return 1
    done
}

ensure_venv() {
    is_installed "$@" && return
    if ! "$venv/bin/pip" --version >/dev/null 2>&1; then
        base_python=$(find_python) || exit 1
        echo "Making $venv" >&2
        "$base_python" -m venv --clear "$venv" >&2 || exit 1
    fi
    extras=$(IFS=,; echo "$*")
    echo "Installing jan-api${extras:+ with the extras: $extras}" >&2
    (cd "$root" && "$venv/bin/pip" install --quiet --disable-pip-version-check -e ".${extras:+[$extras]}" >&2) || exit 1
    for extra in "" "$@"; do
        install_stamp >"$venv/.installed-$extra"
    done
}
