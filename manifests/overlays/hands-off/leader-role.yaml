# Generated from manifests/chart/templates/leader-rbac.yaml by scripts/generate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:link
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To mark a PDB and wake the disruption controller with an annotation, also through the status.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets, poddisruptionbudgets/status]
    verbs: [patch]
  # To say why a rollout waits, and to wake the DaemonSet controller.
  - apiGroups: [apps]
    resources: [daemonsets/status]
    verbs: [patch]
  # To report what was done, and what was refused.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To find the pods that a PDB selects, and their health.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To notice that the node of another replica has fallen silent, and that a drained node is back.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # To count nodes, and to know which are cordoned.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # For a PDB that also selects other workloads' pods: their scales, and a ReplicaSet's Deployment.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [get]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # The same in a few requests, for a PDB that selects many.
  - apiGroups: [apps]
    resources: [replicasets, deployments, statefulsets]
    verbs: [list]
  # To set the caBundle. The admission policy narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [get, list, watch, patch]
