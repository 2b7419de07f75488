{{- if .Values.apiService.enabled -}}
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.daemonset-scale.io
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
spec:
  group: daemonset-scale.io
  version: v1
  # Far below apps, so that "daemonsets" and "ds" keep their meaning in kubectl.
  groupPriorityMinimum: 100
  versionPriority: 100
  service:
    name: daemonset-scale
    namespace: {{ .Release.Namespace | quote }}
    port: 10250
  {{- with include "daemonset-scale.caBundle" . }}
  {{ . }}
  {{- end }}
{{- end }}
