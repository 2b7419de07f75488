# Only serves the scale: no webhook, and no permission to write pods or PDBs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --link=all}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --link=off}
      - {op: test, path: /spec/template/spec/containers/0/args/9, value: --unlink-cordoned}
      - {op: remove, path: /spec/template/spec/containers/0/args/9}
      - {op: remove, path: /spec/template/spec/containers/0/args/8}
  - target: {kind: (Mutating|Validating)WebhookConfiguration}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
  - target: {name: "daemonset-scale(:link|:lease|-webhooks|-nudge|-fallback)"}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
