#!/usr/bin/env bash
# usage: native.sh FOLDER host|3.14|3.14t     Makes FOLDER/python, for this machine.
set -euo pipefail
folder=$1 name=$2
packages=(numpy ml_dtypes zlib-ng rich urllib3 pytest hypothesis)
case $name in
  host) python3 -m venv "$folder/env" && packages=(numpy) ;;
  *t) micromamba create -q -y -p "$folder/env" -c conda-forge pip "python-freethreading=${name%t}" ;;
  *) micromamba create -q -y -p "$folder/env" -c conda-forge pip "python=$name" python-gil ;;
esac
"$folder/env/bin/python" -m pip install --no-compile --only-binary :all: "${packages[@]}"
printf '#!/bin/sh\nexec "%s/env/bin/python" "$@"\n' "$folder" >"$folder/python"
chmod +x "$folder/python"
