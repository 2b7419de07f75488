# Serves the scale and links nothing: no webhook, and no right to write pods or budgets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --link=all}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --link=off}
  - target: {kind: MutatingWebhookConfiguration|Lease}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
  - target: {name: "daemonset-scale:(link|lease)"}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
