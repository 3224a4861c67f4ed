#!/usr/bin/env bash
# Installs one group of test servers and tools on first use, and prints the folder of its programs.
# Usage: install.sh kubernetes|moto|rabbitmq|rabbitmq3|prometheus|packaging|awscli|opentofu
set -euo pipefail

group=${1:?name a group}
root=${NODECLAIM_REAPER_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/nodeclaim-reaper}

die() {
  echo "error: $*" >&2
  exit 1
}

from_conda() {
  local tool
  tool=$(type -P micromamba mamba conda | head -n 1 || true)
  tool=${tool:-${MAMBA_EXE:-${CONDA_EXE:-}}}
  [ -n "$tool" ] || die "the test servers come from conda-forge, and none of micromamba, mamba and conda is on PATH. Install one of them."
  "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# conda-forge files the providers under Terraform's name for them, and OpenTofu looks under its own.
with_providers() {
  from_conda "$@"
  mv "$prefix"/plugins/registry.{terraform.io,opentofu.org}
}

from_pypi() {
  command -v python3 >/dev/null || die "$group needs python3, which is not on PATH."
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet "$@"
}

# conda-forge's Prometheus has no promtool. Unpacking Debian's needs no root and starts no service.
from_debian() {
  mkdir -p "$prefix/bin"
  if command -v prometheus >/dev/null && command -v promtool >/dev/null; then
    ln -s "$(command -v prometheus)" "$(command -v promtool)" "$prefix/bin"
    return
  fi
  command -v apt-get >/dev/null || die "install Prometheus, so that prometheus and promtool are on PATH."
  mkdir -p "$prefix/lists/partial"
  local apt=(apt-get -qq -o "Dir::State::Lists=$prefix/lists" -o "Dir::Cache=$prefix" -o Debug::NoLocking=1)
  "${apt[@]}" update
  (cd "$prefix" && "${apt[@]}" download prometheus && { "${apt[@]}" download promtool 2>/dev/null || true; })
  for package in "$prefix"/*.deb; do dpkg -x "$package" "$prefix/root"; done
  ln -s "$prefix/root/usr/bin/prometheus" "$prefix/root/usr/bin/promtool" "$prefix/bin"
}

case $group in
  kubernetes) recipe=(from_conda 'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd openssl) ;;
  moto) recipe=(from_pypi 'moto[server]==5.2.*' 'cfn-lint==1.*') ;;
  awscli) recipe=(from_pypi 'awscli==1.*') ;;
  rabbitmq) recipe=(from_conda 'rabbitmq-server=4.2') ;;
  rabbitmq3) recipe=(from_conda 'rabbitmq-server=3.13') ;;
  prometheus) recipe=(from_debian) ;;
  packaging) recipe=(from_conda kubernetes-helm docker-compose cargo-deny actionlint shellcheck) ;;
  opentofu) recipe=(with_providers 'opentofu=1.11' 'terraform-provider-aws=6.46' 'terraform-provider-helm=3.1') ;;
  *) die "unknown group $group" ;;
esac

prefix=$root/$group
mkdir -p "$root"
exec 9>"$root/$group.lock"
flock 9
if [ "$(cat "$prefix/.recipe" 2>/dev/null)" != "${recipe[*]}" ]; then
  echo "Installing $group into $prefix" >&2
  rm -rf "$prefix"
  "${recipe[@]}" >&2
  echo "${recipe[*]}" >"$prefix/.recipe"
fi
echo "$prefix/bin"
