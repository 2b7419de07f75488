{{- if and .Values.hostNetwork (eq (int .Values.ports.api) 10250) }}
{{- fail "with hostNetwork, set ports.api to a free port: the kubelet listens on 10250" }}
{{- end }}
{{- $selfManaged := include "daemonset-scale.keepsCertificate" . -}}
apiVersion: v1
kind: Service
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  selector:
    {{- include "daemonset-scale.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 10250, targetPort: api, appProtocol: https}
    - {name: metrics, port: 8080, targetPort: health, appProtocol: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      {{- if .Values.hostNetwork }}
      # There may be no spare node with the ports free.
      {{- end }}
      maxUnavailable: {{ ternary 1 0 (not (empty .Values.hostNetwork)) }}
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "daemonset-scale.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "daemonset-scale.labelsWith" (list . .Values.podLabels) | nindent 6 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: daemonset-scale
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- include "daemonset-scale.pod" . | trim | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "daemonset-scale.selector" . | nindent 14 }}
        {{- end }}
      containers:
        - name: daemonset-scale
          {{- include "daemonset-scale.container" . | nindent 10 }}
          args:
            - serve
            - --link={{ include "daemonset-scale.link" . }}
            - --namespace={{ .Release.Namespace }}
            - --listen={{ .Values.listenAddress }}:{{ .Values.ports.api }}
            - --health-listen={{ .Values.listenAddress }}:{{ .Values.ports.health }}
            - --shutdown-delay=5s
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- if .Values.countMisscheduled }}
            - --count-misscheduled
            {{- end }}
            {{- if $selfManaged }}
            - --cert-lifetime={{ .Values.tls.lifetime }}
            {{- else }}
            - --tls-cert-file=/tls/tls.crt
            - --tls-private-key-file=/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {apiVersion: v1, fieldPath: metadata.name}
          ports:
            - {name: api, containerPort: {{ .Values.ports.api }}}
            - {name: health, containerPort: {{ .Values.ports.health }}}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
          {{- if not $selfManaged }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            {{- if eq .Values.tls.type "secret" }}
            secretName: {{ required "tls.type=secret needs tls.secret.name" .Values.tls.secret.name | quote }}
            {{- else }}
            secretName: daemonset-scale-serving
            {{- end }}
          {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "daemonset-scale.selector" . | nindent 6 }}
{{- end }}
