name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  build:
    needs: ci
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the crate's version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push the image, and pack its binary
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCHITECTURE"
          docker build --tag "$image" .
          docker push "$image"
          docker cp "$(docker create "$image"):/daemonset-scale" .
          tar -czf "daemonset-scale-linux-$ARCHITECTURE.tar.gz" daemonset-scale LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: "*.tar.gz"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Publish the image, the chart, the binaries and the install file
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          repository="ghcr.io/${GITHUB_REPOSITORY,,}"
          version="${GITHUB_REF_NAME#v}"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}
          sed -i "s|newName: .*|newName: $repository|" manifests/base/kustomization.yaml
          sed -i "s|^  repository: .*|  repository: $repository|" manifests/chart/values.yaml
          kubectl kustomize manifests >dist/install.yaml
          helm package manifests/chart --destination dist
          helm push "dist/daemonset-scale-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          (cd dist && sha256sum -- * >"$RUNNER_TEMP/SHA256SUMS")
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/* "$RUNNER_TEMP/SHA256SUMS"
