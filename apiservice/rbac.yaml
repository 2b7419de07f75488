# Generated from manifests/chart/templates/apiservice-rbac.yaml by scripts/generate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:view
  labels:
    app.kubernetes.io/name: daemonset-scale
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  # Whoever may view DaemonSets may view them here too. The edit and admin roles take this in from view.
  - apiGroups: [daemonset-scale.io]
    resources: [daemonsets, daemonsets/scale]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:authentication-reader
  namespace: kube-system
  labels:
    app.kubernetes.io/name: daemonset-scale
# This built-in role reads one ConfigMap, which has the front proxy's CA and header names.
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: extension-apiserver-authentication-reader
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
