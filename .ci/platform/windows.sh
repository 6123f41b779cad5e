#!/usr/bin/env bash
# usage: windows.sh FOLDER     Makes FOLDER/python, which is CPython for Windows under wine.
set -euo pipefail
folder=$1 version=3.12
if ! command -v wine >/dev/null; then
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends wine wine64 >/dev/null
fi
micromamba create -q -y -p "$folder/env" --platform win-64 -c conda-forge "python=$version"
# pip reads markers for this machine, so colorama, which pytest needs on Windows, is named.
python3 -m pip install --no-compile --target "$folder/env/Lib/site-packages" --only-binary :all: \
  --platform win_amd64 --python-version "$version" \
  numpy ml_dtypes zlib-ng rich urllib3 pytest hypothesis colorama

# wine 8 aborts in CopyFile2, which shutil.copy2 can do without.
echo 'import _winapi; del _winapi.CopyFile2' >"$folder/env/Lib/site-packages/wine.pth"

# It lacks a function that numpy 2 calls, so the C runtime is Microsoft's own ucrtbase.dll.
# It aborts in the WMI query of platform.uname(), so WMI (wbemprox) is off. So are its drivers
# (winedevice), which every fstat would otherwise wait for.
cat >"$folder/python" <<END
#!/bin/sh
export WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEPATH="Z:$folder/env/Library/bin"
export WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe,winedevice.exe,wbemprox=;ucrtbase=n,b"
exec wine "$folder/env/python.exe" "\$@"
END
chmod +x "$folder/python"
WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
