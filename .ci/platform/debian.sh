#!/usr/bin/env bash
# usage: debian.sh FOLDER i386|arm64     Makes FOLDER/python.
# It is Debian 13's Python and numpy for that processor, unpacked and not installed.
set -euo pipefail
folder=$1 arch=$2 version=3.13
root=$folder/root

mirror() {
  apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | sed -n 1p
}

# apt, with lists and a cache of its own.
foreign_apt() {
  apt-get -qq -o APT::Architecture="$arch" -o APT::Architectures="$arch" \
    -o APT::Sandbox::User=root -o Debug::NoLocking=1 -o Dir::Cache="$folder/apt" \
    -o Dir::State::lists="$folder/apt/lists" -o Dir::State::status="$folder/apt/status" \
    -o Dir::State::extended_states="$folder/apt/states" \
    -o Dir::Etc::sourcelist="$folder/apt/list" -o Dir::Etc::sourceparts=/dev/null "$@"
}

install() {
  python3 -m pip install --no-compile --target "$root/usr/lib/python3/dist-packages" \
    --only-binary :all: --python-version "$version" "$@"
}

[ -n "$(mirror)" ] || apt-get update -qq
mkdir -p "$folder"/apt/{lists,archives}/partial "$root"
touch "$folder/apt/status"
keys=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keys] $(mirror) trixie main" >"$folder/apt/list"
foreign_apt update
foreign_apt install -y --download-only --no-install-recommends python3 python3-numpy
for package in "$folder"/apt/archives/*.deb; do
  dpkg-deb -x "$package" "$root"
done
rm -r "$folder/apt"
libraries=$(dirname "$root"/usr/lib/*/libc.so.6)
loader=$(echo "$libraries"/ld*.so.[0-9])

# Later releases of hypothesis have compiled parts. i386 is left without ml_dtypes and zlib-ng.
install --platform any rich urllib3 pytest "hypothesis<6.140"
processor=$arch settings=
if [ "$arch" = arm64 ]; then
  install --no-deps --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    ml_dtypes zlib-ng
  # qemu's default processor takes minutes to import numpy.
  processor=aarch64 settings="QEMU_CPU=cortex-a72 OPENBLAS_NUM_THREADS=1"
fi

qemu=
if [ "$arch" = arm64 ] || ! "$loader" --version >/dev/null 2>&1; then
  cd "$folder"
  apt-get -qq -o APT::Sandbox::User=root download qemu-user-static
  dpkg-deb --fsys-tarfile qemu-user-static_*.deb | tar x "./usr/bin/qemu-$processor-static"
  rm qemu-user-static_*.deb
  qemu=$folder/usr/bin/qemu-$processor-static
fi

# With --argv0, sys.executable is this script, so child processes run in the same way.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" $settings
exec $qemu "$loader" --library-path "$libraries:$libraries/blas:$libraries/lapack" \\
  --argv0 "$folder/python" "$root/usr/bin/python$version" "\$@"
END
chmod +x "$folder/python"
