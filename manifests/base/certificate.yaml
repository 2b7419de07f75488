# Generated from manifests/chart/templates/certificate.yaml by scripts/generate.
# The server fills this in. It is listed so that an uninstall removes it.
apiVersion: v1
kind: Secret
metadata:
  name: daemonset-scale-tls
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
type: Opaque
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:certificate
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To keep the serving certificate. With a name, create works only through an apply of that name.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [daemonset-scale-tls]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:certificate
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: daemonset-scale:certificate
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
