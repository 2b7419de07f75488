{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "daemonset-scale.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := dict "api" .Values.networkPolicy.apiFrom "health" .Values.networkPolicy.metricsFrom }}
    - ports:
        - {port: {{ $port }}, protocol: TCP}
      {{- with $peers }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
