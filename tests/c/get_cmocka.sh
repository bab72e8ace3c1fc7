#!/bin/sh
# get_cmocka.sh FOLDER [ARCHITECTURE]: makes sure that the C tests will find cmocka. If the system lacks it,
# or another architecture is named (as Debian does: arm64), this unpacks the distribution's package under
# FOLDER/usr, which needs no root.
set -eu
architecture=${2:-}
mkdir -p "$1"
cd "$1"
if [ -z "$architecture" ] &&
    printf '#if !__has_include(<cmocka.h>)\n#error\n#endif\n' | ${CC:-cc} -E - >/dev/null 2>&1; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "The C tests need cmocka. Install your system's package, often named libcmocka-devel or cmocka." >&2
    exit 1
fi

# The system's package lists may be missing or stale, and only root could renew them.
mkdir -p apt/lists/partial
private_apt() {
    apt-get -qq -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" \
        ${architecture:+-o APT::Architecture=$architecture -o APT::Architectures=$architecture} "$@"
}
private_apt update
private_apt download libcmocka0 libcmocka-dev
for package in *.deb; do
    dpkg-deb --extract "$package" .
done
rm -r apt ./*.deb
