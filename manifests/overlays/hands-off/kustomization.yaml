# The fallback completes every DaemonSet PDB. No pod of yours is written, and there is no permission to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: --link=all}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --link=off}
  - path: leader-role.yaml
  - target: {kind: ValidatingWebhookConfiguration, name: daemonset-scale}
    patch: |
      - {op: test, path: /webhooks/0/name, value: eviction.daemonset-scale.io}
      - {op: remove, path: /webhooks/2}
      - {op: remove, path: /webhooks/1}
