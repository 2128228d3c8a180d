# Shared by the scripts here. They all make their output under a temporary name and then rename
# it, so an interrupted run leaves nothing that a later one would trust.
# shellcheck shell=bash disable=SC2034
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$root/target
# Holds tmp/ and prepared/. The rig moves it to its own disk.
work=${COPPICE_WORK_DIR:-$target}
# Tools such as mke2fs and modprobe live here, and not every root shell has it.
PATH=$PATH:/usr/sbin:/sbin

debian_mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# Debian 12 with its security updates, as lines of a sources.list.
debian_sources() {
    echo "deb [signed-by=$debian_keyring] $1 bookworm main"
    echo "deb [signed-by=$debian_keyring] $1-security bookworm-security main"
}

# Sets $apt_options, with which apt reads Debian 12 into a state of its own under $scratch. It checks
# the signatures, and the host's sources do not matter.
read_debian_lists() {
    mkdir -p "$scratch/"{lists/partial,cache/archives/partial,empty}
    debian_sources "$debian_mirror" >"$scratch/sources.list"
    apt_options=(
        -o "Dir::Etc::SourceList=$scratch/sources.list" -o "Dir::Etc::SourceParts=$scratch/empty"
        -o "Dir::Etc::Preferences=/dev/null" -o "Dir::Etc::PreferencesParts=$scratch/empty"
        -o "Dir::State::Lists=$scratch/lists" -o "Dir::State::Status=/dev/null"
        -o "Dir::Cache=$scratch/cache" -o Acquire::Languages=none -o Acquire::Retries=3
        -o APT::Sandbox::User=root
    )
    step "Reading Debian's package lists" apt-get "${apt_options[@]}" update --error-on=any
}

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

need_root() { [ "$(id -u)" = 0 ] || die "$1 needs root"; }

# need_version NAME LEAST BANNER: the first number in a program's banner is its version.
need_version() {
    [[ $3 =~ [0-9]+(\.[0-9]+)* ]] && dpkg --compare-versions "${BASH_REMATCH[0]}" ge "$2" ||
        die "this needs $1 $2 or later on PATH"
}

# Sets $scratch to a new directory, removed when the script ends.
make_scratch() {
    mkdir -p "$work/tmp"
    scratch=$(mktemp -d "$work/tmp/$(basename "$0").XXXXXX")
    chmod 755 "$scratch"
    trap 'rm -rf --one-file-system "$scratch"' EXIT
}

# step TITLE CMD...: says every ten seconds that CMD is still at work, and shows its output only
# if it fails.
step() {
    local title=$1 log status=0
    shift
    say "$title"
    log=$(mktemp)
    "$@" 2>&1 | record_with_progress "$log" || status=$?
    [ "$status" = 0 ] || tail -n 40 "$log" >&2
    rm -f "$log"
    [ "$status" = 0 ] || die "$title: failed with status $status"
}

record_with_progress() {
    local line last='' began=$SECONDS shown=$SECONDS
    while :; do
        if IFS= read -r -t 10 line; then
            last=$line
        elif [ $? -le 128 ]; then
            break
        fi
        printf '%s\n' "$line" >>"$1"
        if ((SECONDS - shown >= 10)); then
            shown=$SECONDS
            printf '    %3d s  %.90s\n' $((SECONDS - began)) "$last" >&2
        fi
    done
}

has_sha256() { [ "$(sha256sum <"$1")" = "$2  -" ]; }

# copy_modules KERNEL DIR NAME...: a kernel's modules with what they depend on, uncompressed and
# numbered in the order in which they must be loaded. Those built into the kernel are left out.
copy_modules() {
    local kernel=$1 into=$2 number=0 paths path
    shift 2
    mkdir -p "$into"
    paths=$(modprobe --config /dev/null --dirname "$kernel" \
        --set-version "$(cat "$kernel/version")" --show-depends --all "$@" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    for path in $paths; do
        number=$((number + 1))
        xz -dcf "$path" >"$into/$(printf %02d $number)-$(basename "$path" .xz)"
    done
}

# pack_cpio DIR FILE
pack_cpio() {
    find "$1" -exec touch -h -d @0 {} +
    (cd "$1" && find . -mindepth 1 | LC_ALL=C sort | cpio -o -H newc -R 0:0 --reproducible --quiet) >"$2"
}

# Which coppiced to run, and what it boots.
programs=$(realpath -m "${COPPICE_PROGRAMS:-$target/release}")
assets=$(realpath -m "${COPPICE_ASSETS:-$target/assets}")
