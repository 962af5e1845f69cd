#!/usr/bin/env bash
# Make a virtual environment whose Python is conda-forge's for linux-aarch64, run by qemu-user-static.
# It installs nothing on the system, and needs no binfmt_misc: bin/python is a script that starts the emulator.
set -euo pipefail
venv=$(realpath --canonicalize-missing "$1")
project=$(realpath "$(dirname "$0")/../../..")
version=$(<"$project/.python-version")
prefix=$venv/conda
sysroot=$venv/sysroot

if ! qemu=$(command -v qemu-aarch64-static); then
  echo "qemu-aarch64-static is not on PATH: apt-get install qemu-user-static" >&2
  exit 1
fi
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not on PATH: see https://mamba.readthedocs.io" >&2
  exit 1
fi

rm -rf "$prefix" "$sysroot" "$venv/lib"
mkdir -p "$venv"/{bin,apt/lists/partial,apt/archives/partial} "$sysroot"

# Debian provides glibc and the dynamic loader, which a conda environment takes from the system.
apt=(
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$venv/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$venv/apt"
)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends libc6 libstdc++6
for package in "$venv"/apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$sysroot"
done
rm -rf "$venv/apt"
test -e "$sysroot/lib" || ln -s usr/lib "$sysroot/lib"

micromamba create --quiet --yes --no-pyc --prefix "$prefix" --platform linux-aarch64 \
  --override-channels --channel conda-forge "python=$version.*=*_cp${version/./}"

echo "home = $prefix/bin" > "$venv/pyvenv.cfg"
cat > "$venv/bin/python" <<SCRIPT
#!/bin/sh
exec "$qemu" -L "$sysroot" -0 "$venv/bin/python" "$prefix/bin/python$version" "\$@"
SCRIPT
chmod +x "$venv/bin/python"

# The host's pip does the installing, as the emulated one would take many minutes.
"${PYTHON:-python3}" -m pip install --quiet --upgrade --no-compile --no-warn-conflicts \
  --target "$venv/lib/python$version/site-packages" \
  --python-version "$version" --only-binary :all: --platform=manylinux{2014,_2_26,_2_27,_2_28}_aarch64 \
  --constraint "$project/constraints.txt" "$project" hypothesis ml_dtypes pytest pytest-timeout
