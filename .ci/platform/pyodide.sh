#!/usr/bin/env bash
# usage: pyodide.sh FOLDER     Makes FOLDER/python, which is Pyodide in node.
set -euo pipefail
folder=$1
cp "$(dirname "$0")/pyodide.mjs" "$folder"
cd "$folder"
if ! command -v npm >/dev/null; then
  micromamba create -q -y -p "$folder/node" -c conda-forge nodejs
  PATH=$folder/node/bin:$PATH
fi
npm install --silent --prefix . pyodide@314.0.7
# numpy's own wheels for Pyodide begin with 2.6. Later releases of hypothesis have compiled parts.
python3 -m pip install --no-compile --target site --only-binary :all: --python-version 3.14 \
  --ignore-requires-python --platform pyemscripten_2026_0_wasm32 \
  "numpy>=2.6.0rc1" rich urllib3 pytest "hypothesis<6.140"
printf '#!/bin/sh\nexec "%s" "%s/pyodide.mjs" "$@"\n' "$(command -v node)" "$folder" >python
chmod +x python
