# Generated from manifests/chart/templates/rbac.yaml by scripts/generate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # The source of every scale.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch]
  # To know which PDBs need a scale, and for the BUDGETS column.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # To act only while we are registered.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [list, watch]
