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
      {{- include "daemonset-scale.metadataWith" (list . .Values.podLabels .Values.podAnnotations) | nindent 6 }}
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
        # A cordoned node counts too, so a drained replica waits for a node of its own. One node alone gets both.
        {{- range $key, $otherwise := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $otherwise }}
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "daemonset-scale.selector" $ | nindent 14 }}
        {{- end }}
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
            - --api-service={{ .Values.apiService.enabled }}
            - --guard-drains={{ .Values.guardDrains }}
            {{- with .Values.namespaces.include }}
            - --include-namespaces={{ join "," . }}
            {{- end }}
            {{- with .Values.namespaces.exclude }}
            - --exclude-namespaces={{ join "," . }}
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
            # The allocator would keep freed memory for seconds, which raises the peak by a fifth.
            - {name: MIMALLOC_PURGE_DELAY, value: "10"}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: {{ .Values.ports.api }}}
            - {name: health, containerPort: {{ .Values.ports.health }}}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 1
            failureThreshold: 60
          # A frozen replica holds up every PDB in the cluster. It cannot act on SIGTERM, so it gets no time to.
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 3
            terminationGracePeriodSeconds: 1
          {{- if or .Values.guardDrains (not $selfManaged) }}
          volumeMounts:
            {{- if not $selfManaged }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.guardDrains }}
            - {name: reservations, mountPath: /reservations, readOnly: true}
            {{- end }}
      volumes:
          {{- end }}
        {{- if not $selfManaged }}
        - name: tls
          secret:
            {{- if eq .Values.tls.type "secret" }}
            secretName: {{ required "tls.type=secret needs tls.secret.name" .Values.tls.secret.name | quote }}
            {{- else }}
            secretName: daemonset-scale-serving
            {{- end }}
        {{- end }}
        {{- if .Values.guardDrains }}
        # It is never read from here. Cleaners delete a ConfigMap that no pod mounts.
        - name: reservations
          configMap: {name: daemonset-scale-guard, optional: true}
        {{- end }}
{{- if and (hasPrefix "system-" (.Values.priorityClassName | default "")) (ne .Release.Namespace "kube-system") }}
---
# GKE admits a pod of this class only where a quota covers it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: daemonset-scale
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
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
