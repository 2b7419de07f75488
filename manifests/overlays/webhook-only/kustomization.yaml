# Hands-off without the APIService, so that nothing but DaemonSets' PDBs depends on the server.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../hands-off
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/8, value: --api-service=true}
      - {op: replace, path: /spec/template/spec/containers/0/args/8, value: --api-service=false}
  - path: role.yaml
  - target: {name: "v1.daemonset-scale.io|daemonset-scale:(view|authentication-reader)"}
    patch: |
      $patch: delete
      kind: Any
      metadata: {name: any}
