apiVersion: v1
kind: ServiceAccount
metadata:
  name: daemonset-scale
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.metadataWith" (list . dict .Values.serviceAccount.annotations) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
rules:
  # The source of every scale.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, watch]
  # To know which PDBs need a scale, and for the BUDGETS column.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  {{- if .Values.apiService.enabled }}
  # To ask whether a caller may read what it asks for.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To act only while we are registered{{ if include "daemonset-scale.keepsCertificate" . }}, and to set the caBundle{{ end }}.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.daemonset-scale.io]
    verbs: [list, watch{{ if include "daemonset-scale.keepsCertificate" . }}, get, patch{{ end }}]
  {{- else }}
  # To act only while we are registered.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [daemonset-scale]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "ClusterRole" "daemonset-scale") }}
