# For clusters with the OwnerReferencesPermissionEnforcement admission plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  # The plugin demands delete on a pod for any change of its owners. The admission policy refuses a real delete.
  - target: {kind: ClusterRole, name: "daemonset-scale:link"}
    patch: |
      - {op: test, path: /rules/0/resources, value: [pods]}
      - {op: add, path: /rules/0/verbs/-, value: delete}
