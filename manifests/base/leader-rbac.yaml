# Generated from manifests/chart/templates/leader-rbac.yaml by scripts/generate.
# Hands-off keeps this name, so that applying it takes away what the default install was granted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:link
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To link and unlink pods. OwnerReferencesPermissionEnforcement demands delete for that, and the policy refuses a real one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, patch]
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale:link
  labels:
    app.kubernetes.io/name: daemonset-scale
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: daemonset-scale:link
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:lease
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To elect the one replica that writes. With a name, create works only through an apply of that name.
  # Where owner references need permission, giving the Lease its owner takes delete.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [daemonset-scale]
    verbs: [get, create, patch, delete]
  # To prove a replica's cache, to take one on a silent node out of the Service, and to place guard pods.
  # The admission policy narrows the patch.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:lease
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: daemonset-scale:lease
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
