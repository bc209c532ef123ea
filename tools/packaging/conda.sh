#!/usr/bin/env bash
# Sourced by the scripts that make conda-forge environments.

if ! command -v micromamba >/dev/null; then
  echo "$0: this needs micromamba, which installs without root:" \
    "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 2
fi

# ensure_environment PREFIX PACKAGE... or PREFIX --file FILE keeps one that was made the same way.
ensure_environment() {
  local prefix=$1 request
  shift
  if [[ $1 == --file ]]; then request=$(<"$2"); else request=$*; fi
  if [[ ! -e $prefix/.request || $(<"$prefix/.request") != "$request" ]]; then
    rm -rf "$prefix"
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" "$@"
    echo "$request" >"$prefix/.request"
  fi
}
