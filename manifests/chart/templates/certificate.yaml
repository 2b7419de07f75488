{{- if include "daemonset-scale.keepsCertificate" . -}}
# The server fills this in. It is listed so that an uninstall removes it.
apiVersion: v1
kind: Secret
metadata:
  name: daemonset-scale-tls
  {{- include "daemonset-scale.here" . | nindent 2 }}
type: Opaque
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:certificate
  {{- include "daemonset-scale.here" . | nindent 2 }}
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
  {{- include "daemonset-scale.here" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "Role" "daemonset-scale:certificate") }}
{{- end }}
