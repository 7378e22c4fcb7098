#!/usr/bin/env bash
# Installs the servers that the tests start, where they are missing: from Debian or from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
export PATH=$tools/servers/bin:$PATH

has() { command -v "$1" >/dev/null; }

from_debian() {
  has apt-get || return 1
  local as_root=()
  if [ "$(id -u)" != 0 ]; then
    has sudo || return 1
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >/dev/null
}

from_conda_forge() {
  local verb=create
  [ -d "$tools/servers/conda-meta" ] && verb=install
  for conda in micromamba mamba conda; do
    if has $conda; then
      $conda $verb -y -q -p "$tools/servers" --override-channels -c conda-forge "$1" >/dev/null
      return
    fi
  done
  return 1
}

for server in redis-server memcached; do
  has $server || from_debian $server || from_conda_forge $server || {
    echo "Install $server with your package manager, then run this again." >&2
    exit 1
  }
done
has minio || from_conda_forge minio-server || echo "MinIO cannot be had here, so the tests use moto's S3." >&2

has chromium || from_debian chromium || echo "Chromium cannot be had here, so the report is not opened." >&2

# ministack pins botocore, so it gets an environment of its own.
if [ ! -x "$tools/ministack/bin/ministack" ]; then
  .venv/bin/python -m venv "$tools/ministack"
  "$tools/ministack/bin/pip" install --quiet ministack==1.5.33
fi
