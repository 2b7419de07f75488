{{- if eq .Values.tls.type "cert-manager" }}
{{- if not .Values.tls.certManager.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: daemonset-scale-root
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  selfSigned: {}
---
# A long-lived CA, so that renewing the serving certificate leaves the caBundle alone.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: daemonset-scale-ca
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  isCA: true
  commonName: daemonset-scale CA
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  secretName: daemonset-scale-ca
  issuerRef: {name: daemonset-scale-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: daemonset-scale-ca
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  ca: {secretName: daemonset-scale-ca}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  dnsNames: [daemonset-scale.{{ .Release.Namespace }}.svc]
  duration: {{ .Values.tls.lifetime }}
  privateKey: {algorithm: ECDSA}
  secretName: daemonset-scale-serving
  issuerRef: {{ .Values.tls.certManager.issuerRef | default (dict "name" "daemonset-scale-ca") | toJson }}
{{- end }}
