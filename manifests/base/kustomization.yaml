apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - ../../apiservice
  - rbac.yaml
  - certificate.yaml
  - leader-rbac.yaml
  - webhooks.yaml
  - admission-policy.yaml
  - server.yaml
  - guard.yaml
  - guard-policy.yaml
# Point this at the image that you built and pushed. Every overlay follows.
images:
  - name: daemonset-scale
    newName: daemonset-scale
# Guard pods run the server's image, and their admission policy admits no other.
replacements:
  - source: {kind: Deployment, name: daemonset-scale, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: ValidatingAdmissionPolicy, name: daemonset-scale-guard}
        fieldPaths: [spec.variables.0.expression]
        options: {delimiter: "'", index: 1}
