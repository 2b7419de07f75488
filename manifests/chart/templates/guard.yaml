{{- define "daemonset-scale.guardLabels" -}}
app.kubernetes.io/name: daemonset-scale-guard
admission.datadoghq.com/enabled: "false"
istio.io/dataplane-mode: none
kuma.io/sidecar-injection: disabled
sidecar.istio.io/inject: "false"
{{- end }}

{{- define "daemonset-scale.guardAnnotations" -}}
cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
consul.hashicorp.com/connect-inject: "false"
descheduler.alpha.kubernetes.io/prefer-no-eviction: "true"
dynatrace.com/inject: "false"
kubernetes.azure.com/no-http-proxy-vars: "true"
linkerd.io/inject: disabled
prometheus.io/scrape: "false"
sidecar.opentelemetry.io/inject: "false"
vault.hashicorp.com/agent-inject: "false"
{{- range list "dotnet" "go" "java" "nodejs" "python" }}
instrumentation.opentelemetry.io/inject-{{ . }}: "false"
{{- end }}
{{- end }}

{{- if .Values.guardDrains -}}
# The server keeps its reservations here. It mounts this so that no cleaner takes it for unused.
apiVersion: v1
kind: ConfigMap
metadata:
  name: daemonset-scale-guard
  namespace: {{ .Release.Namespace | quote }}
  {{- include "daemonset-scale.metadataWith" (list . dict (dict "reloader.stakater.com/ignore" "true")) | nindent 2 }}
---
# Only a critical pod takes a guard pod's slot, and a guard pod never takes another's.
# It also controls the guard pods, so that drains evict them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: daemonset-scale-guard
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
value: 1000000000
preemptionPolicy: Never
---
# It matches no node. The server makes each guard pod from its template, which is like the server's own so that the same
# rules admit it. The server first tries it with no account, probe or request.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: daemonset-scale-guard
  {{- include "daemonset-scale.here" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: daemonset-scale-guard
  template:
    metadata:
      # Another name, so that the Service and the PDB do not select these pods. The rest keeps injectors away.
      labels:
        {{- merge (include "daemonset-scale.guardLabels" . | fromYaml) (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- merge (include "daemonset-scale.guardAnnotations" . | fromYaml) (.Values.podAnnotations | default dict) (.Values.commonAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      nodeSelector:
        daemonset-scale.io/no-node: "true"
      priorityClassName: daemonset-scale-guard
      serviceAccountName: daemonset-scale
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 0
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
      securityContext:
        {{- $user := pick (.Values.podSecurityContext | default dict) "runAsUser" "runAsGroup" "fsGroup" "supplementalGroups" }}
        {{- merge (dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault")) $user | toYaml | nindent 8 }}
      containers:
        - name: pause
          image: {{ include "daemonset-scale.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [pause, {{ printf "--health-listen=%s:8080" .Values.listenAddress | quote }}]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
          startupProbe:
            httpGet: {path: /livez, port: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: 8080}
          securityContext:
            {{- $fixed := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
            {{- merge $fixed (pick (.Values.securityContext | default dict) "runAsUser" "runAsGroup" "runAsNonRoot" "seccompProfile") | toYaml | nindent 12 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: daemonset-scale-guard
  {{- include "daemonset-scale.metadataWithCA" . | nindent 2 }}
webhooks:
  # It fails closed: while the server is down, a guarded node does not drain. No other eviction reaches it.
  - {{ include "daemonset-scale.webhook" (list . "guard" 10) | indent 4 | trim }}
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: guard-pods-only
        expression: request.namespace == '{{ .Release.Namespace }}' && request.name.startsWith('daemonset-scale-guard-')
  # Makes a guarded DaemonSet's rollout wait for room. It fails closed, so it has no rules until the server adds them,
  # with a condition that lists those DaemonSets.
  - {{ include "daemonset-scale.webhook" (list . "rollout" 5) | indent 4 | trim }}
    sideEffects: NoneOnDryRun
    matchConditions:
      - name: the-daemonset-controller
        expression: >-
          request.userInfo.username in
          ['system:serviceaccount:kube-system:daemon-set-controller', 'system:kube-controller-manager']
      - name: a-ready-daemonset-pod
        expression: >-
          !has(oldObject.metadata.deletionTimestamp) &&
          oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet') &&
          oldObject.?status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True')
      {{- include "daemonset-scale.inScope" . | trim | nindent 6 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:guard
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
rules:
  # To name it as each guard pod's controller.
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    resourceNames: [daemonset-scale-guard]
    verbs: [get]
  # To list the guarded DaemonSets{{ if include "daemonset-scale.keepsCertificate" . }}, and to set the caBundle{{ end }}. The admission policy narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [daemonset-scale-guard]
    verbs: [{{ if include "daemonset-scale.keepsCertificate" . }}get, {{ end }}list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale:guard
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "ClusterRole" "daemonset-scale:guard") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:guard
  {{- include "daemonset-scale.here" . | nindent 2 }}
rules:
  # To keep the guard pods. The admission policies hold this to exactly those.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # To keep the reservations, and to make their ConfigMap again.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [daemonset-scale-guard]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:guard
  {{- include "daemonset-scale.here" . | nindent 2 }}
{{ include "daemonset-scale.grant" (list . "Role" "daemonset-scale:guard") }}
{{- end }}
