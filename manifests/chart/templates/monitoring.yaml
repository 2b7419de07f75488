{{/* Makes every aggregation keep the cluster's label. Takes the root context and a file with queries. */}}
{{- define "daemonset-scale.perCluster" -}}
{{- $text := (first .).Files.Get (last .) }}
{{- with (first .).Values.clusterLabel }}
{{- $text = regexReplaceAll `\b(sum|max|min|count) by \(` $text (printf "${1} by (%s, " .) }}
{{- $text = regexReplaceAll `\b(sum|max|min|count)\(` $text (printf "${1} by (%s) (" .) }}
{{- $text = replace `"legendFormat": "` (printf `"legendFormat": "{{%s}} ` .) $text }}
{{- /* absent() cannot name a cluster, so a cluster is down if it was there within a day. */}}
{{- $info := "daemonset_scale_build_info" }}
{{- $down := printf "(group by (%s) (last_over_time(%s[1d])) unless group by (%s) (%s)) or absent_over_time(%s[1d])" . $info . $info $info }}
{{- $text = replace (printf "absent(%s)" $info) $down $text }}
{{- end }}
{{- $text }}
{{- end }}

{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: daemonset-scale
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.metadataWith" (list . .Values.serviceMonitor.labels dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "daemonset-scale.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval | quote }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: daemonset-scale
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.metadataWith" (list . .Values.prometheusRule.labels dict) | nindent 2 }}
spec:
  {{- $alerts := include "daemonset-scale.perCluster" (list . "files/alerts.yaml") | fromYaml }}
  {{- with $url := .Values.prometheusRule.runbookUrl }}
  {{- range (first $alerts.groups).rules }}
  {{- $_ := set .annotations "runbook_url" (printf "%s#%s" $url (lower .alert)) }}
  {{- end }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: daemonset-scale-dashboard
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.metadataWith" (list . .Values.dashboard.labels dict) | nindent 2 }}
data:
  daemonset-scale.json: {{ include "daemonset-scale.perCluster" (list . "files/dashboard.json") | quote }}
{{- end }}
