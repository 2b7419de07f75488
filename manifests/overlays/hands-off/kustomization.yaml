# The fallback completes every DaemonSet PDB. No pod is written, and there is no permission to.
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
      - {op: replace, path: /spec/template/spec/containers/0/args/8, value: --fallback=all}
  - path: leader-role.yaml
  - target: {kind: ValidatingWebhookConfiguration}
    patch: |
      - {op: remove, path: /webhooks}
