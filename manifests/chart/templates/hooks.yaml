{{/* Takes the root context, the hook's name, when it runs, and its weight. */}}
{{- define "daemonset-scale.hook" -}}
name: {{ index . 1 }}
{{ include "daemonset-scale.metadataWith" (list (index . 0) dict (dict "helm.sh/hook" (index . 2) "helm.sh/hook-weight" (index . 3) "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded")) }}
{{- end }}

{{/* Takes the root context, the Job's name, when it runs, its ServiceAccount and its arguments. */}}
{{- define "daemonset-scale.hookJob" -}}
{{- $root := index . 0 -}}
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ $root.Release.Namespace | quote }}
  {{- include "daemonset-scale.hook" (list $root (index . 1) (index . 2) "1") | nindent 2 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      # Another name, so that the Service and the PDB do not select this pod.
      labels:
        {{- merge (dict "app.kubernetes.io/name" "daemonset-scale-unlink") ($root.Values.podLabels | default dict) ($root.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with merge dict ($root.Values.podAnnotations | default dict) ($root.Values.commonAnnotations | default dict) }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ index . 3 }}
      restartPolicy: Never
      {{- include "daemonset-scale.pod" $root | trim | nindent 6 }}
      containers:
        - name: unlink
          {{- include "daemonset-scale.container" $root | nindent 10 }}
          args: {{ index . 4 | toJson }}
          {{- with $root.Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
{{- end }}

{{- if .Values.hooks.enabled }}
{{- $links := include "daemonset-scale.links" . }}
{{- $included := .Values.namespaces.include }}
{{- $unregister := ternary "--delete-apiservice" "--delete-webhook" .Values.apiService.enabled }}
---
# It runs while the server's account and the priority class's quota still exist, so it needs no object of its own.
{{ include "daemonset-scale.hookJob" (list . "daemonset-scale-uninstall" "pre-delete" "daemonset-scale" (list "unlink" $unregister)) }}
{{- if or (not $links) $included }}
{{- $arguments := list "unlink" }}
{{- if $links }}
{{- $arguments = append $arguments (printf "--keep-namespaces=%s" (join "," $included)) }}
{{- end }}
{{- $when := "post-upgrade,post-rollback" }}
{{- $hook := include "daemonset-scale.hook" (list . "daemonset-scale-unlink" $when "0") }}
---
# The server may just have lost its permission to write some pods, so this removes the links that it made before.
{{ include "daemonset-scale.hookJob" (list . "daemonset-scale-unlink" $when "daemonset-scale-unlink" $arguments) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- $hook | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $hook | nindent 2 }}
rules:
  # To restore the owner references of linked pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch{{ if .Values.ownerReferencesPermissionEnforcement }}, delete{{ end }}]
  # To remove our annotations.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets/status]
    verbs: [patch]
  # To remove the condition of a rollout that was waiting.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
  - apiGroups: [apps]
    resources: [daemonsets/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $hook | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: daemonset-scale-unlink
subjects:
  - kind: ServiceAccount
    name: daemonset-scale-unlink
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
{{- end }}
