# shellcheck shell=bash
# Sourced by the other scripts: moves to the project's root, and installs and builds.

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit

# To build and run Reprise.
packages=(bubblewrap ca-certificates cmake curl gcc libarchive-dev libc6-dev libcjson-dev
    libcurl4-openssl-dev libevent-dev libpcre2-dev libpq-dev libseccomp-dev libsqlite3-dev
    libssl-dev libunistring-dev libwslay-dev libyaml-dev make ninja-build pkg-config python3
    python3-pip tzdata)

say() {
    printf '==> %s\n' "$*" >&2
}

fail() {
    printf '%s: %s\n' "$0" "$*" >&2
    exit 2
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        fail "there is no sudo; run this as root, then try again: $*"
    fi
}

# Installs what is missing of `packages` and the arguments.
install_packages() {
    local name missing=()
    if ! command -v dpkg-query >/dev/null; then
        say "Not Debian or Ubuntu; assuming the equivalents of: ${packages[*]} $*"
        return
    fi
    for name in "${packages[@]}" "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] ||
            missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    # One broken third-party source must not stop the rest.
    as_root apt-get update -qq || say "apt-get update failed; trying with the lists at hand"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
}

# Tests start their own, so the packages are to leave nothing running.
install_postgres() {
    local setting=/etc/postgresql-common/createcluster.d/reprise-test.conf
    if command -v dpkg-query >/dev/null && ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
        as_root install -D -m 644 /dev/stdin "$setting" <<<'create_main_cluster = false'
        install_packages postgresql
        as_root rm "$setting"
    fi
    if ! PATH=$PATH:/usr/sbin command -v pgbouncer >/dev/null; then
        install_packages pgbouncer
        as_root systemctl disable --now pgbouncer &>/dev/null || true
    fi
}

# Ubuntu, from 23.10, lets a program use user namespaces only if its AppArmor profile says so.
allow_user_namespaces() {
    local switch=/proc/sys/kernel/apparmor_restrict_unprivileged_userns
    local profile=/etc/apparmor.d/reprise-bwrap
    local unprivileged=()
    [[ -r $switch && $(<"$switch") == 1 ]] || return 0
    ((EUID != 0)) || unprivileged=(setpriv --reuid=65534 --regid=65534 --clear-groups)
    "${unprivileged[@]}" bwrap --unshare-all --ro-bind / / true 2>/dev/null && return
    say "AppArmor denies bubblewrap user namespaces; installing $profile to allow them"
    install_packages apparmor
    as_root install -m 644 packaging/reprise-bwrap "$profile"
    as_root apparmor_parser --replace "$profile" ||
        fail "cannot load $profile; inside a container, load it on the host"
}

# Takes the build directory, then options for CMake.
configure() {
    CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} cmake --log-level=WARNING -S . -B "$@" >/dev/null
}

# The tools of tests/requirements.txt, in .venv.
install_python_tools() {
    local python=/usr/bin/python3
    cmp -s tests/requirements.txt .venv/requirements.txt && .venv/bin/pytest --version &>/dev/null &&
        return
    say "Installing the Python tools in .venv"
    [[ -x $python ]] || python=python3
    "$python" -m venv --clear .venv
    # Most of their modules are never imported, and compiling those takes as long as all the rest.
    .venv/bin/pip install --quiet --disable-pip-version-check --no-compile -r tests/requirements.txt
    cp tests/requirements.txt .venv/
}

# The project's files whose names match a pattern, one a line.
sources() {
    find . \( -path './.*' -o -path './build*' \) -prune -o -type f -name "$1" -printf '%P\n' | sort
}
