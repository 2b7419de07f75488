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
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - name: Check that the tag is the crate's version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@v3
      - run: scripts/check-packages
      - name: Build the image, and run it on real nodes
        run: |
          docker build --tag daemonset-scale .
          docker cp "$(docker create daemonset-scale):/daemonset-scale" .
          name=registry.example.com/daemonset-scale:0.1.0
          docker tag daemonset-scale "$name"
          docker save --output "$RUNNER_TEMP/image.tar" "$name"
          sudo apt-get update -qq
          sudo --preserve-env env "PATH=$PATH" "TESTBED_IMAGE=$RUNNER_TEMP/image.tar" scripts/test-nodes image::
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push that image, and pack its binary
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCHITECTURE"
          docker tag daemonset-scale "$image"
          docker push "$image"
          tar -czf "daemonset-scale-linux-$ARCHITECTURE.tar.gz" daemonset-scale LICENSE
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.architecture }}
          path: "*.tar.gz"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      attestations: write
      contents: write
      # For keyless signing: the certificate names this workflow and the tag.
      id-token: write
      packages: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: sigstore/cosign-installer@v4.1.2
      # The image is one static binary, so the lock file is what says what it holds.
      - uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          format: spdx-json
          output-file: dist/sbom.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - name: Push the image and the chart, and render the install files
        id: push
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}"
          charts="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          version="${GITHUB_REF_NAME#v}"
          docker buildx imagetools create --tag "$image:$version" "$image:$version"-{amd64,arm64}
          sed -i "s|newName: .*|newName: $image|" manifests/base/kustomization.yaml
          sed -i "s|^  repository: .*|  repository: $image|" manifests/chart/values.yaml
          kubectl kustomize manifests >dist/install.yaml
          for overlay in hands-off webhook-only; do
            kubectl kustomize "manifests/overlays/$overlay" >"dist/install-$overlay.yaml"
          done
          helm package manifests/chart --destination dist
          helm push "dist/daemonset-scale-$version.tgz" "oci://$charts" 2>&1 | tee "$RUNNER_TEMP/pushed"
          {
            echo "image=$image"
            echo "image-digest=$(docker buildx imagetools inspect "$image:$version" --format '{{json .Manifest}}' | jq -er .digest)"
            echo "chart=$charts/daemonset-scale"
            echo "chart-digest=$(sed -n 's/^Digest: //p' "$RUNNER_TEMP/pushed")"
          } >>"$GITHUB_OUTPUT"
        shell: bash
      - name: Sign both by digest, and attach the SBOM
        env:
          IMAGE: ${{ steps.push.outputs.image }}@${{ steps.push.outputs.image-digest }}
          CHART: ${{ steps.push.outputs.chart }}@${{ steps.push.outputs.chart-digest }}
        run: |
          cosign sign --yes --recursive "$IMAGE"
          cosign sign --yes "$CHART"
          cosign attest --yes --type spdxjson --predicate dist/sbom.spdx.json "$IMAGE"
      - uses: actions/attest-build-provenance@v4
        with:
          subject-name: ${{ steps.push.outputs.image }}
          subject-digest: ${{ steps.push.outputs.image-digest }}
          push-to-registry: true
      - uses: actions/attest-build-provenance@v4
        with:
          subject-name: ${{ steps.push.outputs.chart }}
          subject-digest: ${{ steps.push.outputs.chart-digest }}
          push-to-registry: true
      - uses: actions/attest-build-provenance@v4
        with:
          subject-path: dist/*
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- * >"$RUNNER_TEMP/SHA256SUMS")
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/* "$RUNNER_TEMP/SHA256SUMS"
