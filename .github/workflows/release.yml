name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: The tag is the crate's and the chart's version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" config/helm/Chart.yaml
          grep -Fx "appVersion: $version" config/helm/Chart.yaml

  test:
    needs: version
    uses: ./.github/workflows/test.yml

  binaries:
    needs: version
    strategy:
      matrix:
        # Debian 11's glibc is old enough for Amazon Linux 2023. `dist` needs more memory than a macOS runner has.
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, container: "rust:1.95-bullseye", profile: dist}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, container: "rust:1.95-bullseye", profile: dist}
          - {platform: darwin-amd64, runner: macos-15-intel, container: "", profile: release}
          - {platform: darwin-arm64, runner: macos-15, container: "", profile: release}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    env:
      PLATFORM: ${{ matrix.platform }}
      PROFILE: ${{ matrix.profile }}
    steps:
      - uses: actions/checkout@v5
      - name: Install Rust
        if: runner.os == 'macOS'
        run: rustup default 1.95
      - name: Build
        run: cargo build --locked --profile "$PROFILE"
      - name: Pack
        run: |
          mkdir stage assets
          cp "target/$PROFILE/nodeclaim-reaper" README.md LICENSE stage
          ln -s nodeclaim-reaper stage/kubectl-reaper
          stage/kubectl-reaper --version
          tar -czf "assets/nodeclaim-reaper-$PLATFORM.tar.gz" -C stage nodeclaim-reaper kubectl-reaper README.md LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: assets

  publish:
    needs: [test, binaries]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write
      attestations: write
    env:
      REGISTRY: ghcr.io
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          path: assets
          merge-multiple: true
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - uses: anchore/sbom-action/download-syft@v0
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}

      - name: Name the image and the chart
        run: |
          {
            echo "VERSION=${GITHUB_REF_NAME#v}"
            echo "IMAGE=$REGISTRY/${GITHUB_REPOSITORY,,}"
            echo "CHARTS=$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/charts"
          } >>"$GITHUB_ENV"
      - name: Unpack the image's binaries
        run: |
          for archive in assets/*-linux-*.tar.gz; do
            folder=binaries/$(basename "${archive#*nodeclaim-reaper-}" .tar.gz)
            mkdir -p "$folder"
            tar -xzf "$archive" -C "$folder" nodeclaim-reaper
          done
      - id: image
        uses: docker/build-push-action@v6
        with:
          context: .
          file: config/Dockerfile
          build-contexts: binaries=binaries
          platforms: linux/amd64,linux/arm64
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
          sbom: true
          push: true

      - name: Push the chart
        run: |
          sed -i "s|^  repository: .*|  repository: $IMAGE|" config/helm/values*.yaml
          helm package config/helm --destination assets
          helm push "assets/nodeclaim-reaper-$VERSION.tgz" "oci://$CHARTS"
      - name: List the crates, and sum everything
        run: |
          syft scan file:Cargo.lock --source-name nodeclaim-reaper --source-version "$VERSION" -o spdx-json=assets/sbom.spdx.json
          (cd assets && sha256sum -- *) >checksums.txt

      - uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: checksums.txt
      - uses: actions/attest-build-provenance@v3
        with:
          subject-name: ${{ env.IMAGE }}
          subject-digest: ${{ steps.image.outputs.digest }}
          push-to-registry: true
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes assets/* checksums.txt
