{{/* Names are fixed: the APIService is one per cluster, and so is the install. */}}

{{- define "daemonset-scale.selector" -}}
app.kubernetes.io/name: daemonset-scale
{{- end }}

{{/* Labels and annotations. Takes the root context, further labels and further annotations. */}}
{{- define "daemonset-scale.metadataWith" -}}
{{- $root := index . 0 -}}
labels:
  {{- merge (include "daemonset-scale.selector" $root | fromYaml) (index . 1 | default dict) ($root.Values.commonLabels | default dict) | toYaml | nindent 2 }}
{{- with merge dict (index . 2 | default dict) ($root.Values.commonAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "daemonset-scale.metadata" -}}
{{ include "daemonset-scale.metadataWith" (list . dict dict) }}
{{- end }}

{{/* The rest of a namespaced object's metadata. */}}
{{- define "daemonset-scale.here" -}}
namespace: {{ .Release.Namespace | quote }}
{{ include "daemonset-scale.metadata" . }}
{{- end }}

{{/* A link points to the APIService. YAML reads an unquoted off as false. */}}
{{- define "daemonset-scale.link" -}}
{{ and .Values.apiService.enabled .Values.link | default "off" }}
{{- end }}

{{- define "daemonset-scale.links" -}}
{{ if ne (include "daemonset-scale.link" .) "off" }}true{{ end }}
{{- end }}

{{/* The included namespaces that exist, apart by spaces. helm template sees no cluster, and takes them all to exist. */}}
{{- define "daemonset-scale.existingNamespaces" -}}
{{- $isOffline := not (lookup "v1" "Namespace" "" "kube-system") }}
{{- range .Values.namespaces.include | default list | uniq }}
{{- if or $isOffline (eq . $.Release.Namespace) (lookup "v1" "Namespace" "" .) }}{{ . }} {{ end }}
{{- end }}
{{- end }}

{{- define "daemonset-scale.keepsCertificate" -}}
{{ if eq .Values.tls.type "self-managed" }}true{{ end }}
{{- end }}

{{/* Takes the root context, the kind of role and its name. */}}
{{- define "daemonset-scale.grant" -}}
{{- $root := index . 0 -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{/* For an object that has a caBundle. */}}
{{- define "daemonset-scale.metadataWithCA" -}}
{{- $inject := dict "cert-manager.io/inject-ca-from" (printf "%s/daemonset-scale" .Release.Namespace) -}}
{{ include "daemonset-scale.metadataWith" (list . dict (ternary $inject dict (eq .Values.tls.type "cert-manager"))) }}
{{- end }}

{{/* Otherwise the field is left out, so that applying the chart again does not wipe it. */}}
{{- define "daemonset-scale.caBundle" -}}
{{- if eq .Values.tls.type "secret" -}}
{{- $pem := .Values.tls.secret.caBundle | default "" | replace "\ufeff" "" -}}
{{- $pem = regexReplaceAll "\\s*[\\r\\n]\\s*" $pem "\n" | trim -}}
{{- if not (contains "-----BEGIN CERTIFICATE-----\n" $pem) -}}
{{- fail "tls.type=secret needs tls.secret.caBundle: the CA certificate, as PEM in UTF-8" -}}
{{- end -}}
caBundle: {{ printf "%s\n" $pem | b64enc }}
{{- end }}
{{- end }}

{{/* What the server's pods and the hook Jobs' have in common. */}}
{{- define "daemonset-scale.pod" -}}
{{- pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" | list | include "daemonset-scale.nonEmpty" }}
tolerations:
  {{- with .Values.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  # A small cluster may have no second node but this.
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # By default a pod stays on a dead node for five minutes.
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- end }}

{{- define "daemonset-scale.nonEmpty" -}}
{{- range $key, $value := first . }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "daemonset-scale.image" -}}
{{- $image := .Values.image -}}
{{ ternary (printf "%s@%s" $image.repository $image.digest) (printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion)) (not (empty $image.digest)) }}
{{- end }}

{{- define "daemonset-scale.container" -}}
image: {{ include "daemonset-scale.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}
