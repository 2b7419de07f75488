{{- if .Values.apiService.enabled -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:view
  {{- include "daemonset-scale.metadataWith" (list . (dict "rbac.authorization.k8s.io/aggregate-to-view" "true") dict) | nindent 2 }}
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
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
# This built-in role reads one ConfigMap, which has the front proxy's CA and header names.
{{ include "daemonset-scale.grant" (list . "Role" "extension-apiserver-authentication-reader") }}
{{- end }}
