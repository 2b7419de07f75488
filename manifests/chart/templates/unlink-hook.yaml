{{- define "daemonset-scale.hook" -}}
name: daemonset-scale-unlink
{{ include "daemonset-scale.labels" . }}
annotations:
  # It runs once the server has lost its webhook and its rights, so that nothing links the pods again.
  helm.sh/hook: post-delete{{ if not (include "daemonset-scale.links" .) }},post-upgrade,post-rollback{{ end }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "daemonset-scale.hook" . | nindent 2 }}
rules:
  # To restore the owner references of linked pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch{{ if .Values.ownerReferencesPermissionEnforcement }}, delete{{ end }}]
  # To remove our annotation.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "daemonset-scale.hook" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: daemonset-scale-unlink
subjects:
  - kind: ServiceAccount
    name: daemonset-scale-unlink
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 3
  template:
    metadata:
      # Another name, so that the Service and the budget do not select this pod.
      labels:
        {{- merge (dict "app.kubernetes.io/name" "daemonset-scale-unlink") (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: daemonset-scale-unlink
      restartPolicy: Never
      {{- include "daemonset-scale.pod" . | trim | nindent 6 }}
      containers:
        - name: unlink
          {{- include "daemonset-scale.container" . | nindent 10 }}
          args: [unlink]
