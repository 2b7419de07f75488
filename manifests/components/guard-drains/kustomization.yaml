# The drain guard. It goes with any install.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - guard.yaml
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --guard-drains}
# Guard pods run the server's image, and the policy admits no other. So set the image before this component, not after.
replacements:
  - source: {kind: Deployment, name: daemonset-scale, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: DaemonSet, name: daemonset-scale-guard}
        fieldPaths: [spec.template.spec.containers.0.image]
      - select: {kind: ValidatingAdmissionPolicy, name: daemonset-scale-guard}
        fieldPaths: [spec.variables.0.expression]
        options: {delimiter: "'", index: 1}
